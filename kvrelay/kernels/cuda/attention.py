"""The two kinds of attention layer. Each caches the step's KV, and then attends over the pages."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.weights import norm_weight
from kvrelay.kernels.cuda.attention_tiles import absorption_tiles
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.decode_attention import DecodeAttention
from kvrelay.kernels.cuda.flash import PagedKv, base_2_scale
from kvrelay.kernels.cuda.head_matmul import HeadMatmul
from kvrelay.kernels.cuda.indexer import cut_prompts
from kvrelay.kernels.cuda.latent_prefill import LatentPrefill
from kvrelay.kernels.cuda.prefill_attention import PrefillAttention
from kvrelay.kernels.cuda.rope import rope_and_cache_kv, rope_and_cache_latents, rope_latent_queries
from kvrelay.kernels.cuda.rowwise import vectors_per_program
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import DeviceWeights

# The kernel takes a weight and an epsilon even for a norm that it does not apply.
_UNUSED_NORM = ops.Norm(None, eps=1.0)


class Attention:
    def __init__(self, node: ops.Attention, kv: PagedKv, loader: DeviceWeights) -> None:
        self._node = node
        self._kv = kv
        self._device = loader.device
        self._cos_sin = loader.rope_table(node.rope) if node.rope else None
        self._q_norm = node.q_norm or _UNUSED_NORM
        self._k_norm = node.k_norm or _UNUSED_NORM
        norms = (self._q_norm, self._k_norm, node.v_norm or _UNUSED_NORM)
        norm_weights = [norm_weight(loader.source, norm, node.head_dim) for norm in norms]
        self._norm_weights = self._device.constant(np.stack(norm_weights))
        sinks = loader.floats(node.sinks) * base_2_scale(1.0) if node.sinks else None
        scale = node.score_scale
        self._prefill = PrefillAttention(
            self._device, kv, heads=node.heads, scale=scale, sinks=sinks
        )
        self._decode = DecodeAttention(
            self._device, kv, heads=node.heads, dim=node.head_dim, scale=scale, sinks=sinks
        )

    def __call__(self, batch: DeviceBatch, qkv: Tensor) -> Tensor:
        queries = self._rope_and_cache(batch, qkv)
        out = self._device.empty(*queries.shape)
        if batch.host_prefills:
            self._prefill(out, batch, queries)
        for decodes in self._decode.slices(batch):
            self._decode(out, batch, decodes, queries)
        return out.flatten(1)

    def _rope_and_cache(self, batch: DeviceBatch, qkv: Tensor) -> Tensor:
        """Caches any keys and values, and returns the queries as [row, head, dim]."""
        node = self._node
        kv = self._kv
        rows = len(qkv)
        queries = self._device.empty(rows, node.heads, node.head_dim)
        new_kv_heads = 0 if node.kv_from else node.kv_heads
        vectors = rows * (node.heads + 2 * new_kv_heads)
        vector_block = vectors_per_program(node.head_dim)
        page_stride, head_stride, _, slot_stride, _ = kv.cache.stride()
        self._device.launch(
            rope_and_cache_kv,
            (cdiv(vectors, vector_block),),
            queries=queries,
            cache=kv.cache,
            kv_scales=kv.scales,
            qkv=qkv,
            norm_weights=self._norm_weights,
            cos_sin=self._cos_sin,
            positions=batch.positions,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            rows=rows,
            q_eps=float(self._q_norm.eps),
            k_eps=float(self._k_norm.eps),
            v_eps=float(node.v_norm.eps) if node.v_norm else None,
            temperature_gain=float(node.temperature.gain) if node.temperature else 0.0,
            HEADS=node.heads,
            KV_HEADS=new_kv_heads,
            DIM=node.head_dim,
            ROPE_PAIRS=len(node.rope.frequencies) if node.rope else 0,
            Q_NORM=int(node.q_norm is not None),
            K_NORM=int(node.k_norm is not None),
            TEMPERATURE_STEP=node.temperature.step if node.temperature else 0,
            TEMPERATURE_SHIFT=node.temperature.shift if node.temperature else 0,
            PAGE_STRIDE=page_stride,
            HEAD_STRIDE=head_stride,
            SLOT_STRIDE=slot_stride,
            VECTOR_BLOCK=vector_block,
            DIM_BLOCK=next_power_of_2(node.head_dim),
        )
        return queries


class LatentAttention:
    """Multi-head latent attention (MLA).

    For prompt rows, `kv_b_proj` expands the cached latents to keys and values. For reply rows it
    is absorbed: it is applied to their queries and their results, and never to the cache.

    With a selection, the prompt rows from position top_k on are absorbed too. Each has its own
    keys, so expanding those would cost more than it saves. Earlier rows see every key.
    """

    def __init__(self, node: ops.LatentAttention, kv: PagedKv, loader: DeviceWeights) -> None:
        self._node = node
        self._kv = kv
        self._device = loader.device
        self._cos_sin = loader.rope_table(node.rope)
        self._norm_weight = loader.norm_weight(node.norm, node.latent_dim)
        kv_b_proj = loader.floats(node.kv_b_proj, self._device.dtype)
        kv_b_proj = kv_b_proj.view(node.heads, -1, node.latent_dim)  # [head, key | value, latent]
        self._prefill = LatentPrefill(self._device, node, kv, kv_b_proj)
        key_matrices = kv_b_proj[:, : node.qk_nope_head_dim]
        value_matrices = kv_b_proj[:, node.qk_nope_head_dim :].transpose(1, 2)
        tiles = absorption_tiles(self._device.dtype_name)
        self._query_to_latent = HeadMatmul(self._device, key_matrices, tiles)
        self._latent_to_value = HeadMatmul(self._device, value_matrices, tiles)
        self._top_k = node.selection.top_k if node.selection else None
        self._decode = DecodeAttention(
            self._device,
            kv,
            heads=node.heads,
            dim=node.latent_dim,
            scale=node.scale,
            top_k=self._top_k,
        )

    def __call__(
        self, batch: DeviceBatch, queries: Tensor, latents: Tensor, picks: Tensor | None
    ) -> Tensor:
        node = self._node
        self._rope_and_cache(batch, latents)
        queries = queries.view(len(queries), node.heads, -1)
        rope_queries = self._rope_queries(batch, queries)
        out = self._device.empty(len(queries), node.heads, node.value_dim)
        expanded_prefills = batch.host_prefills
        absorbed_batches = [batch]
        if self._top_k and batch.host_prefills:
            parts = cut_prompts(self._device, batch.host_prefills, self._top_k)
            expanded_prefills = parts.dense
            if parts.sparse_rows is not None:
                absorbed_batches.append(replace(batch, decodes=parts.sparse_rows))
        if expanded_prefills:
            self._prefill(out, batch, expanded_prefills, queries, rope_queries)
        for absorbed in absorbed_batches:
            for decodes in self._decode.slices(absorbed):
                self._attend_absorbed(out, absorbed, decodes, queries, rope_queries, picks)
        return out.flatten(1)

    def _attend_absorbed(
        self,
        out: Tensor,
        batch: DeviceBatch,
        decodes: range,
        queries: Tensor,
        rope_queries: Tensor,
        picks: Tensor | None,
    ) -> None:
        node = self._node
        rows = batch.decodes[2 * decodes.start : 2 * decodes.stop]
        latent_queries = self._device.empty(len(decodes), node.heads, node.latent_dim)
        attended = self._device.empty(len(decodes), node.heads, node.latent_dim)
        self._query_to_latent(latent_queries, queries, x_decodes=rows)
        self._decode(attended, batch, decodes, latent_queries, rope_queries, picks)
        self._latent_to_value(out, attended, out_decodes=rows)

    def _rope_and_cache(self, batch: DeviceBatch, latents: Tensor) -> None:
        node = self._node
        kv = self._kv
        rows = len(latents)
        row_block = vectors_per_program(node.latent_dim)
        page_stride, _, _, slot_stride, _ = kv.cache.stride()
        self._device.launch(
            rope_and_cache_latents,
            (cdiv(rows, row_block),),
            cache=kv.cache,
            kv_scales=kv.scales,
            latents=latents,
            norm_weight=self._norm_weight,
            cos_sin=self._cos_sin,
            positions=batch.positions,
            table_starts=batch.table_starts[kv.group_index],
            tables=batch.tables,
            rows=rows,
            eps=float(node.norm.eps),
            LATENT_DIM=node.latent_dim,
            ROPE_PAIRS=len(node.rope.frequencies),
            PAGE_STRIDE=page_stride,
            SLOT_STRIDE=slot_stride,
            ROW_BLOCK=row_block,
            LATENT_BLOCK=next_power_of_2(node.latent_dim),
            ROPE_BLOCK=next_power_of_2(node.rotary_dim),
        )

    def _rope_queries(self, batch: DeviceBatch, queries: Tensor) -> Tensor:
        """Returns the rotated part of the queries, as [row, head, rotary dim]."""
        node = self._node
        rows = len(queries)
        out = self._device.empty(rows, node.heads, node.rotary_dim)
        vector_block = vectors_per_program(node.rotary_dim)
        self._device.launch(
            rope_latent_queries,
            (cdiv(rows * node.heads, vector_block),),
            out=out,
            queries=queries,
            cos_sin=self._cos_sin,
            positions=batch.positions,
            rows=rows,
            HEADS=node.heads,
            NOPE_DIM=node.qk_nope_head_dim,
            ROPE_PAIRS=len(node.rope.frequencies),
            VECTOR_BLOCK=vector_block,
            ROPE_BLOCK=next_power_of_2(node.rotary_dim),
        )
        return out

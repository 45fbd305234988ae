"""The two kinds of attention layer. Each caches the step's KV, and then attends over the pages."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.weights import norm_weight
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.flash import FlashAttention, PagedKv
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
        q_weight = norm_weight(loader.source, self._q_norm, node.head_dim)
        k_weight = norm_weight(loader.source, self._k_norm, node.head_dim)
        self._norm_weights = self._device.constant(np.stack([q_weight, k_weight]))
        self._attend = FlashAttention(
            self._device, kv, heads=node.heads, dim=node.head_dim, scale=node.score_scale
        )

    def __call__(self, batch: DeviceBatch, qkv: Tensor) -> Tensor:
        queries = self._rope_and_cache(batch, qkv)
        return self._attend(batch, queries).flatten(1)

    def _rope_and_cache(self, batch: DeviceBatch, qkv: Tensor) -> Tensor:
        """Caches the keys and values, and returns the queries as [row, head, dim]."""
        node = self._node
        kv = self._kv
        rows = len(qkv)
        queries = self._device.empty(rows, node.heads, node.head_dim)
        vectors = rows * (node.heads + 2 * node.kv_heads)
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
            temperature_gain=float(node.temperature.gain) if node.temperature else 0.0,
            HEADS=node.heads,
            KV_HEADS=node.kv_heads,
            DIM=node.head_dim,
            ROPE_PAIRS=len(node.rope.frequencies) if node.rope else 0,
            Q_NORM=int(node.q_norm is not None),
            K_NORM=int(node.k_norm is not None),
            TEMPERATURE_STEP=node.temperature.step if node.temperature else 0,
            PAGE_STRIDE=page_stride,
            HEAD_STRIDE=head_stride,
            SLOT_STRIDE=slot_stride,
            VECTOR_BLOCK=vector_block,
            DIM_BLOCK=next_power_of_2(node.head_dim),
        )
        return queries


class LatentAttention:
    """Absorbed MLA: `kv_b_proj` is applied to the queries and the results, never to the cache."""

    def __init__(self, node: ops.LatentAttention, kv: PagedKv, loader: DeviceWeights) -> None:
        self._node = node
        self._kv = kv
        self._device = loader.device
        self._cos_sin = loader.rope_table(node.rope)
        self._norm_weight = loader.norm_weight(node.norm, node.latent_dim)
        kv_b_proj = loader.floats(node.kv_b_proj, self._device.dtype)
        kv_b_proj = kv_b_proj.view(node.heads, -1, node.latent_dim)  # [head, key | value, latent]
        self._query_to_latent = kv_b_proj[:, : node.qk_nope_head_dim]
        self._latent_to_value = kv_b_proj[:, node.qk_nope_head_dim :].transpose(1, 2)
        self._attend = FlashAttention(
            self._device, kv, heads=node.heads, dim=node.latent_dim, scale=node.scale
        )

    def __call__(self, batch: DeviceBatch, queries: Tensor, latents: Tensor) -> Tensor:
        node = self._node
        self._rope_and_cache(batch, latents)
        rope_queries = self._rope_queries(batch, queries)
        nope_queries = queries.view(len(queries), node.heads, -1)[..., : node.qk_nope_head_dim]
        latent_queries = self._matmul_by_head(nope_queries, self._query_to_latent)
        attended = self._attend(batch, latent_queries, rope_queries)
        return self._matmul_by_head(attended, self._latent_to_value).flatten(1)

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

    def _matmul_by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiplies [row, head, input] by [head, input, output], to [row, head, output]."""
        heads, _, outputs = matrices.shape
        out = self._device.empty(len(x), heads, outputs)
        torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
        return out

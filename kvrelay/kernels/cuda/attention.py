"""The two attention layers, from their input to their output."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.graph import ops
from kvrelay.graph.weights import norm_weight
from kvrelay.kernels.cuda.batch import DeviceBatch
from kvrelay.kernels.cuda.flash import PagedKv, attend
from kvrelay.kernels.cuda.rope import place_heads, place_latents, rotate_tails
from kvrelay.kernels.cuda.rowwise import ELEMENTS
from kvrelay.kernels.cuda.tiles import cdiv, next_power_of_2
from kvrelay.kernels.cuda.weights import WeightLoader

_NO_NORM = ops.Norm(None, 1.0)


class Attention:
    def __init__(self, node: ops.Attention, kv: PagedKv, weights: WeightLoader) -> None:
        self._node, self._kv, self._device = node, kv, weights.device
        self._rope = weights.rope(node.rope) if node.rope else None
        self._norms = (node.q_norm or _NO_NORM, node.k_norm or _NO_NORM)
        weight = [norm_weight(weights.source, norm, node.head_dim) for norm in self._norms]
        self._norm_weight = weights.device.constant(np.stack(weight))

    def __call__(self, batch: DeviceBatch, x: Tensor) -> Tensor:
        node, device, kv, rows = self._node, self._device, self._kv, len(x)
        q = device.empty(rows, node.heads, node.head_dim)
        lines = max(1, ELEMENTS // next_power_of_2(node.head_dim))
        device.launch(
            place_heads,
            (cdiv(rows * (node.heads + 2 * node.kv_heads), lines),),
            *(q, kv.memory, kv.scales, x, self._norm_weight, self._rope),
            *(batch.positions, batch.table_starts[kv.index], batch.tables, rows),
            *(float(norm.eps) for norm in self._norms),
            float(node.temperature.gain) if node.temperature else 0.0,
            HEADS=node.heads,
            KV_HEADS=node.kv_heads,
            DIM=node.head_dim,
            HALF=len(node.rope.frequencies) if node.rope else 0,
            Q_NORM=int(node.q_norm is not None),
            K_NORM=int(node.k_norm is not None),
            TEMPERATURE_STEP=node.temperature.step if node.temperature else 0,
            LINES=lines,
            BLOCK=next_power_of_2(node.head_dim),
            **kv.strides,
        )
        return attend(device, kv, batch, q, None, node.head_dim**-0.5).flatten(1)


class LatentAttention:
    """Absorbed: the expansion is applied to queries and results, and never to the cache."""

    def __init__(self, node: ops.LatentAttention, kv: PagedKv, weights: WeightLoader) -> None:
        self._node, self._kv, self._device = node, kv, weights.device
        self._rope = weights.rope(node.rope)
        self._norm_weight = weights.norm_weight(node.norm, node.latent_dim)
        kv_b_proj = weights.floats(node.kv_b_proj, weights.device.dtype)
        kv_b_proj = kv_b_proj.view(node.heads, -1, node.latent_dim)
        self._absorb = kv_b_proj[:, : node.qk_nope_head_dim]
        self._expand = kv_b_proj[:, node.qk_nope_head_dim :].transpose(1, 2)

    def __call__(self, batch: DeviceBatch, x: Tensor, latents: Tensor) -> Tensor:
        node, device, kv, rows = self._node, self._device, self._kv, len(x)
        half, tail_block = len(node.rope.frequencies), next_power_of_2(node.rotary_dim)
        each = max(1, ELEMENTS // next_power_of_2(node.latent_dim))
        device.launch(
            place_latents,
            (cdiv(rows, each),),
            *(kv.memory, kv.scales, latents, self._norm_weight, self._rope),
            *(batch.positions, batch.table_starts[kv.index], batch.tables, rows),
            *(float(node.norm.eps), node.latent_dim, half),
            *(kv.strides["PAGE_STRIDE"], kv.strides["SLOT_STRIDE"]),
            *(each, next_power_of_2(node.latent_dim), tail_block),
        )
        tails, lines = device.empty(rows, node.heads, node.rotary_dim), ELEMENTS // tail_block
        device.launch(
            rotate_tails,
            (cdiv(rows * node.heads, lines),),
            *(tails, x, self._rope, batch.positions, rows),
            *(node.heads, node.qk_nope_head_dim, half, lines, tail_block),
        )
        q = self._by_head(x.view(rows, node.heads, -1)[..., : node.qk_nope_head_dim], self._absorb)
        mixed = attend(device, kv, batch, q, tails, node.scale)
        return self._by_head(mixed, self._expand).flatten(1)

    def _by_head(self, x: Tensor, matrices: Tensor) -> Tensor:
        """[row, head, a] times [head, a, b]"""
        out = self._device.empty(len(x), len(matrices), matrices.shape[2])
        torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
        return out

"""Attention for one sequence. `cache` is this layer's [page, head, plane, slot, dim]."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.cache_specs import KvGroup
from kvrelay.graph.floats import FP8_MAX, Floats
from kvrelay.kernels.reference.weights import Weights


class Pages:
    """One sequence's view of one layer's cache, during one step."""

    def __init__(
        self,
        cache: Tensor,
        group: KvGroup,
        table: Sequence[int],
        start: int,
        count: int,
        scales: Floats | None,
    ) -> None:
        """`scales` are those of an FP8 cache: [head, key | value]."""
        self._scales = None
        if scales is not None:
            self._scales = torch.from_numpy(scales).T[: group.planes, :, None]
        self._cache = cache[..., : group.head_dim].permute(0, 3, 2, 1, 4)
        self._table, self._size = torch.tensor(table), group.page_tokens
        self.new = torch.arange(start, start + count)
        self._seen = torch.arange(group.first_key(start), start + count)
        first = torch.tensor([group.first_key(position) for position in self.new.tolist()])
        self._mask = (self._seen >= first[:, None]) & (self._seen <= self.new[:, None])

    def extend(self, rows: Tensor) -> Tensor:
        """Stores the new tokens' [token, plane, head, dim], and reads back all that they see."""
        if self._scales is not None:
            rows = (rows / self._scales).clamp(-FP8_MAX, FP8_MAX)
        self._cache[self._slots(self.new)] = rows.to(self._cache.dtype)
        seen = self._cache[self._slots(self._seen)].float()
        return seen if self._scales is None else seen * self._scales

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))  # [1, head, token, dim]
        y = functional.scaled_dot_product_attention(
            q, k, v, attn_mask=self._mask, scale=scale, enable_gqa=True
        )
        return y[0].transpose(0, 1).flatten(1)

    def _slots(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        return self._table[positions // self._size], positions % self._size


def attention(node: ops.Attention, x: Tensor, pages: Pages, weights: Weights) -> Tensor:
    heads = x.view(len(x), -1, node.head_dim)
    q, k, v = heads.split_with_sizes([node.heads, node.kv_heads, node.kv_heads], dim=1)
    q = weights.rotate(weights.norm(q, node.q_norm), node.rope, pages.new)
    k = weights.rotate(weights.norm(k, node.k_norm), node.rope, pages.new)
    if node.temperature:
        steps = (pages.new + 1) // node.temperature.step
        q = q * (1 + node.temperature.gain * steps.log1p())[:, None, None]
    k, v = pages.extend(torch.stack([k, v], 1)).unbind(1)
    return pages.attend(q, k, v)


def latent_attention(
    node: ops.LatentAttention, x: Tensor, latent: Tensor, pages: Pages, weights: Weights
) -> Tensor:
    """Expands every cached latent to keys and values, where the fast back ends absorb instead."""
    q, q_rotary = x.view(len(x), node.heads, -1).tensor_split([node.qk_nope_head_dim], dim=-1)
    q = torch.cat([q, weights.rotate(q_rotary, node.rope, pages.new)], dim=-1)
    c, rotary = latent[:, None].tensor_split([node.latent_dim], dim=-1)
    new = torch.cat([weights.norm(c, node.norm), weights.rotate(rotary, node.rope, pages.new)], -1)
    c, rotary = pages.extend(new[:, None])[:, 0].tensor_split([node.latent_dim], dim=-1)
    expanded = weights.project(c, node.kv_b_proj).view(len(c), node.heads, -1)
    k, v = expanded.tensor_split([node.qk_nope_head_dim], dim=-1)
    k = torch.cat([k, rotary.expand(-1, node.heads, -1)], dim=-1)
    return pages.attend(q, k, v, node.scale)

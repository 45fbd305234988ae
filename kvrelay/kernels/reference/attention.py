"""Attention, latent attention and its indexer over paged KV, one sequence at a time."""

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.graph import ops
from kvrelay.graph.floats import FP8_MAX
from kvrelay.kernels.backend import Segment
from kvrelay.kernels.reference.step import Caches, Step
from kvrelay.kernels.reference.weights import Weights

_KvNode = ops.Attention | ops.LatentAttention | ops.Indexer
NO_POSITION = -1  # fills up the picks of a token that has fewer than top_k positions to pick from


class SequenceKv:
    """One sequence's view of one layer's cache, during one step."""

    def __init__(self, node: _KvNode, segment: Segment, caches: Caches) -> None:
        spec = node.cache_spec
        self._page_tokens = spec.page_tokens
        self._page_table = torch.tensor(caches.page_table(node, segment))
        pages = caches.pages(node)[..., : spec.head_dim]  # [page, head, plane, slot, dim]
        self._pages = pages.permute(0, 3, 2, 1, 4)  # [page, slot, plane, head, dim]

        self._fp8_scales = None  # [plane, head, 1]
        scales = caches.kv_scales[node]
        if scales is not None:
            self._fp8_scales = torch.from_numpy(scales).T[: spec.planes, :, None]

        end = segment.start + len(segment.tokens)
        self.positions = torch.arange(segment.start, end)  # of the new tokens
        self._key_positions = torch.arange(spec.first_key(segment.start), end)
        first_keys = torch.tensor(
            [spec.first_key(position) for position in self.positions.tolist()]
        )
        is_in_reach = self._key_positions >= first_keys[:, None]
        is_causal = self._key_positions <= self.positions[:, None]
        self.mask = is_in_reach & is_causal  # [new token, key]

    def extend(self, rows: Tensor) -> Tensor:
        """Stores the new tokens' [token, plane, head, dim], and returns all that they attend to.

        The new rows are read back too, so they are rounded just as they will be in later steps.
        """
        if self._fp8_scales is not None:
            rows = (rows / self._fp8_scales).clamp(-FP8_MAX, FP8_MAX)
        self._pages[self._slots(self.positions)] = rows.to(self._pages.dtype)
        return self.read()

    def read(self) -> Tensor:
        """Returns all that the new tokens attend to, as [token, plane, head, dim]."""
        cached = self._pages[self._slots(self._key_positions)].float()
        return cached if self._fp8_scales is None else cached * self._fp8_scales

    def restrict(self, picks: Tensor) -> None:
        """Lets each new token see only the positions in its row of `picks`."""
        for mask, positions in zip(self.mask, picks, strict=True):
            mask &= torch.isin(self._key_positions, positions)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, sinks: Tensor | None = None
    ) -> Tensor:
        """Returns [token, head * dim]. q, k and v are [token, head, dim]."""
        mask = self.mask
        if sinks is not None:
            # A sink is a key and a value of zeros, whose score comes from the mask.
            k, v = (torch.cat([part, torch.zeros_like(part[:1])]) for part in (k, v))
            key_biases = torch.where(mask, 0.0, -torch.inf).expand(len(sinks), -1, -1)
            mask = torch.cat([key_biases, sinks[:, None, None].expand(-1, len(q), 1)], dim=-1)
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))  # [1, head, token, dim]
        heads = functional.scaled_dot_product_attention(
            q, k, v, attn_mask=mask, scale=scale, enable_gqa=True
        )
        return heads[0].transpose(0, 1).flatten(1)

    def _slots(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the page of each position, and its slot in that page."""
        return self._page_table[positions // self._page_tokens], positions % self._page_tokens


def attention(node: ops.Attention, step: Step) -> Tensor:
    results = []
    for segment, rows in step.segments():
        kv = SequenceKv(node, segment, step.caches)
        results.append(_attend(node, step.values[node.x][rows], kv, step.weights))
    return torch.cat(results)


def latent_attention(node: ops.LatentAttention, step: Step) -> Tensor:
    results = []
    for segment, rows in step.segments():
        kv = SequenceKv(node, segment, step.caches)
        if node.selection:
            kv.restrict(step.values[node.selection][rows])
        queries = step.values[node.x][rows]
        latents = step.values[node.latent][rows]
        results.append(_attend_to_latents(node, queries, latents, kv, step.weights))
    return torch.cat(results)


def indexer(node: ops.Indexer, step: Step) -> Tensor:
    """Returns the positions that each token picks, the best first."""
    results = []
    for segment, rows in step.segments():
        kv = SequenceKv(node, segment, step.caches)
        queries, keys, head_weights = (step.values[source][rows] for source in node.inputs)
        scores = _index_scores(node, queries, keys, head_weights, kv, step.weights)
        scores = scores.masked_fill(~kv.mask, -torch.inf)
        picks = scores.argsort(dim=-1, descending=True, stable=True)[:, : node.top_k]
        picks[picks > kv.positions[:, None]] = NO_POSITION
        results.append(functional.pad(picks, (0, node.top_k - picks.shape[1]), value=NO_POSITION))
    return torch.cat(results)


def _index_scores(
    node: ops.Indexer,
    queries: Tensor,
    new_keys: Tensor,
    head_weights: Tensor,
    kv: SequenceKv,
    weights: Weights,
) -> Tensor:
    """Caches the new keys, and returns [new token, position]."""
    norm = node.key_norm
    new_keys = functional.layer_norm(
        new_keys, [node.head_dim], weights[norm.weight], weights[norm.bias], norm.eps
    )
    new_keys = weights.rotate(new_keys[:, None], node.rope, kv.positions)
    keys = kv.extend(new_keys[:, None])[:, 0, 0]
    q = weights.rotate(queries.view(len(queries), node.heads, -1), node.rope, kv.positions)
    scores = torch.zeros(len(q), len(keys))
    for head in range(node.heads):
        scores += head_weights[:, head, None] * (q[:, head] @ keys.T).relu()
    return scores


def _attend(node: ops.Attention, qkv: Tensor, kv: SequenceKv, weights: Weights) -> Tensor:
    q, keys_and_values = qkv.view(len(qkv), -1, node.head_dim).tensor_split([node.heads], dim=1)
    q = weights.rotate(weights.norm(q, node.q_norm), node.rope, kv.positions)
    if node.temperature:
        steps = (kv.positions + node.temperature.shift) // node.temperature.step
        q = q * (1 + node.temperature.gain * steps.log1p())[:, None, None]
    if node.kv_from:
        k, v = kv.read().unbind(1)
    else:
        k, v = keys_and_values.chunk(2, dim=1)
        k = weights.rotate(weights.norm(k, node.k_norm), node.rope, kv.positions)
        v = weights.norm(v, node.v_norm)
        k, v = kv.extend(torch.stack([k, v], dim=1)).unbind(1)
    return kv.attend(q, k, v, node.scale, weights[node.sinks] if node.sinks else None)


def _attend_to_latents(
    node: ops.LatentAttention, queries: Tensor, latents: Tensor, kv: SequenceKv, weights: Weights
) -> Tensor:
    """Expands every cached latent to keys and values.

    The fast back ends absorb `kv_b_proj` into the queries and the results instead, so this checks
    them by a different route.
    """
    q = queries.view(len(queries), node.heads, -1)
    q_nope, q_rope = q.tensor_split([node.qk_nope_head_dim], dim=-1)
    q = torch.cat([q_nope, weights.rotate(q_rope, node.rope, kv.positions)], dim=-1)

    compressed, k_rope = latents[:, None].tensor_split([node.latent_dim], dim=-1)
    compressed = weights.norm(compressed, node.norm)
    k_rope = weights.rotate(k_rope, node.rope, kv.positions)
    new_latents = torch.cat([compressed, k_rope], dim=-1)  # [token, 1 head, dim]
    all_latents = kv.extend(new_latents[:, None])[:, 0]

    compressed, k_rope = all_latents.tensor_split([node.latent_dim], dim=-1)
    expanded = weights.project(compressed, node.kv_b_proj).view(len(compressed), node.heads, -1)
    k_nope, v = expanded.tensor_split([node.qk_nope_head_dim], dim=-1)
    k = torch.cat([k_nope, k_rope.expand(-1, node.heads, -1)], dim=-1)
    return kv.attend(q, k, v, node.scale)

"""The least time that a workload can take: the work in a model's graph, over the ceilings.

Weights and KV count as bfloat16. Element-wise work and recurrent state count as free.
"""

import math
from dataclasses import dataclass

from benchmarks.ceilings import Ceilings
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup, page_bytes
from kvrelay.graph.graph import matrices_of
from kvrelay.models.registry import Model

_ITEM_BYTES = 2


@dataclass(frozen=True)
class Work:
    flops: float
    size_bytes: float

    def least_s(self, ceilings: Ceilings) -> float:
        return max(self.flops / ceilings.flops_per_s, self.size_bytes / ceilings.bytes_per_s)


def step(model: Model, streams: int, start: int, tokens: int) -> Work:
    """Each stream has `start` tokens cached, computes `tokens` more, and samples once."""
    flops = items = 0.0
    for node in model.graph.nodes:
        each = 1 if node in model.graph.sampled else tokens
        weights = sum(math.prod(weight.shape) for weight in matrices_of(node))
        if isinstance(node, ops.LatentAttention):
            weights = math.prod(node.kv_b_proj.shape)
        picked = node.routing.top_k / len(node.experts) if isinstance(node, ops.Experts) else 1
        flops += 2 * streams * each * weights * picked
        items += weights * (1 - (1 - picked) ** (streams * each))  # if routing is uniform
        if isinstance(node, ops.Attention | ops.LatentAttention):
            group = model.layout.groups[model.layout.places[node][0]]
            assert isinstance(group, KvGroup)
            end = start + tokens
            flops += 2 * streams * _pairs(group, end - each, end) * _products_a_pair(node)
            keys = end - group.first_key(start)
            items += streams * keys * group.heads * group.planes * group.head_dim
    return Work(flops, items * _ITEM_BYTES)


def least_s(model: Model, ceilings: Ceilings, streams: int, prompt: int, reply: int) -> float:
    """For streams that start together: one step for their prompts, then one for each token."""
    decode = step(model, streams, prompt + reply // 2, 1).least_s(ceilings)
    return step(model, streams, 0, prompt).least_s(ceilings) + (reply - 1) * decode


def limits(model: Model, ceilings: Ceilings) -> dict[str, float]:
    """For the figures of the standard workloads that have a limit."""
    return {
        "single.tokens_per_s": 128 / least_s(model, ceilings, 1, 128, 128),
        "batch.tokens_per_s": 16 * 128 / least_s(model, ceilings, 16, 256, 128),
        "prefill.first_token_s": least_s(model, ceilings, 1, 2048, 1),
        "mixed.gap_p99_ms": 1000 * step(model, 4, 64 + 384, 1).least_s(ceilings),
    }


def kv_bytes(model: Model, tokens: int) -> float:
    groups = [group for group in model.layout.groups if isinstance(group, KvGroup)]
    return sum(page_bytes(group, "bfloat16") for group in groups) * tokens / PAGE_TOKENS


def _pairs(group: KvGroup, start: int, end: int) -> int:
    """Of a query in this range and a key that it sees."""
    return sum(position + 1 - group.first_key(position) for position in range(start, end))


def _products_a_pair(node: ops.Attention | ops.LatentAttention) -> int:
    if isinstance(node, ops.Attention):
        return node.heads * 2 * node.head_dim
    return node.heads * (node.qk_nope_head_dim + node.rotary_dim + node.value_dim)

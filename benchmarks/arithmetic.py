"""The least time that a workload can take, by the roofline model.

A step takes at least its FLOPs over the machine's peak, and at least the bytes that it reads over
the machine's bandwidth. Weights and KV count as bfloat16. Elementwise ops and recurrent state count
as free.
"""

import math
from dataclasses import dataclass

from benchmarks.ceilings import Ceilings
from kvrelay.graph import ops
from kvrelay.graph.cache_specs import ITEM_BYTES, PAGE_TOKENS, KvGroup, page_bytes
from kvrelay.models.registry import Model

_DTYPE = "bfloat16"
_FLOPS_PER_MULTIPLY_ADD = 2


@dataclass(frozen=True)
class Work:
    flops: float
    size_bytes: float  # read from memory

    def __add__(self, other: "Work") -> "Work":
        return Work(self.flops + other.flops, self.size_bytes + other.size_bytes)

    def least_s(self, ceilings: Ceilings) -> float:
        return max(self.flops / ceilings.flops_per_s, self.size_bytes / ceilings.bytes_per_s)


def step(model: Model, streams: int, start: int, tokens: int) -> Work:
    """Returns the work of a step in which each stream has `start` tokens cached, computes `tokens`
    more, and samples once.
    """
    work = Work(0.0, 0.0)
    for node in model.graph.nodes:
        rows_per_stream = 1 if node in model.graph.sampled else tokens
        work += _matmul_work(node, rows=streams * rows_per_stream)
        if isinstance(node, ops.Attention | ops.LatentAttention):
            work += _attention_work(node, streams, positions=range(start, start + tokens))
    return work


def least_s(model: Model, ceilings: Ceilings, streams: int, prompt: int, reply: int) -> float:
    """Returns the least time for streams that start together: one prefill, and then the decodes."""
    prefill = step(model, streams, start=0, tokens=prompt)
    average_decode = step(model, streams, start=prompt + reply // 2, tokens=1)
    return prefill.least_s(ceilings) + (reply - 1) * average_decode.least_s(ceilings)


def limits(model: Model, ceilings: Ceilings) -> dict[str, float]:
    """Returns the best possible value of each figure of the standard workloads that has one."""
    reply = 128
    batch_streams = 16
    single_s = least_s(model, ceilings, streams=1, prompt=128, reply=reply)
    batch_s = least_s(model, ceilings, streams=batch_streams, prompt=256, reply=reply)
    mixed_decode = step(model, streams=4, start=64 + 384, tokens=1)
    return {
        "single.tokens_per_s": reply / single_s,
        "batch.tokens_per_s": batch_streams * reply / batch_s,
        "prefill.first_token_s": least_s(model, ceilings, streams=1, prompt=2048, reply=1),
        "mixed.gap_p99_ms": 1000 * mixed_decode.least_s(ceilings),
    }


def kv_bytes(model: Model, tokens: int) -> float:
    groups = [group for group in model.layout.groups if isinstance(group, KvGroup)]
    return sum(page_bytes(group, _DTYPE) for group in groups) * tokens / PAGE_TOKENS


def _matmul_work(node: ops.Node, rows: int) -> Work:
    matrices = [node.kv_b_proj] if isinstance(node, ops.LatentAttention) else node.matrices
    parameters = sum(math.prod(matrix.shape) for matrix in matrices)
    share_per_row = 1.0
    if isinstance(node, ops.Experts):
        share_per_row = node.routing.top_k / len(node.experts)
    # An expert is read if any row picks it. Routing is taken to be uniform.
    share_read = 1 - (1 - share_per_row) ** rows
    return Work(
        flops=_FLOPS_PER_MULTIPLY_ADD * rows * parameters * share_per_row,
        size_bytes=parameters * share_read * ITEM_BYTES[_DTYPE],
    )


def _attention_work(
    node: ops.Attention | ops.LatentAttention, streams: int, positions: range
) -> Work:
    spec = node.cache_spec
    query_key_pairs = sum(position + 1 - spec.first_key(position) for position in positions)
    if isinstance(node, ops.Attention):
        key_and_value_dim = 2 * node.head_dim
    else:
        key_and_value_dim = node.qk_nope_head_dim + node.rotary_dim + node.value_dim
    multiply_adds = streams * query_key_pairs * node.heads * key_and_value_dim

    tokens_read = positions.stop - spec.first_key(positions.start)
    token_bytes = spec.heads * spec.planes * spec.head_dim * ITEM_BYTES[_DTYPE]
    return Work(
        flops=_FLOPS_PER_MULTIPLY_ADD * multiply_adds,
        size_bytes=streams * tokens_read * token_bytes,
    )

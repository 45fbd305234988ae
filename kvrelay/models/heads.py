"""The heads of one layer's grouped-query attention, as one tensor-parallel rank holds them."""

from dataclasses import dataclass
from typing import Any

from kvrelay.graph import ops
from kvrelay.models.shard import Shard
from kvrelay.models.slices import deinterleaved_rows, head_rows, projection


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Gives the projections of a rank's heads, and the op that attends with them."""

    module: str  # as the checkpoint names it
    shard: Shard
    hidden_size: int
    head_dim: int
    total_heads: int
    total_kv_heads: int
    bias: bool = False  # whether the projections of queries, keys and values have one
    interleaved_rope: bool = False  # whether the checkpoint expects RoPE to rotate neighbours
    gated: bool = False  # whether q_proj has an output gate after each head's query

    @property
    def query_heads(self) -> range:
        return self.shard.heads(self.total_heads, "attention heads")

    @property
    def kv_heads(self) -> range:
        return self.shard.shared_heads(self.total_kv_heads, "KV heads")

    @property
    def query_rows(self) -> range:
        """This rank's part of all the heads' queries, and of their results."""
        return head_rows(self.query_heads, self.head_dim)

    @property
    def kv_rows(self) -> range:
        """This rank's part of all the heads' keys, and of their values."""
        return head_rows(self.kv_heads, self.head_dim)

    @property
    def query_size(self) -> int:
        return self.total_heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.total_kv_heads * self.head_dim

    def q_proj(self) -> ops.Projection:
        return self._from_q_proj(offset=0, interleaved=self.interleaved_rope)

    def gate_proj(self) -> ops.Projection:
        return self._from_q_proj(offset=self.head_dim, interleaved=False)

    def k_proj(self) -> ops.Projection:
        starts = self.kv_rows[:: self.head_dim]
        return self._project("k_proj", self.kv_size, starts, self.interleaved_rope)

    def v_proj(self) -> ops.Projection:
        starts = self.kv_rows[:: self.head_dim]
        return self._project("v_proj", self.kv_size, starts, interleaved=False)

    def qkv(self, x: ops.Node) -> ops.Linear:
        return ops.Linear(x, (self.q_proj(), self.k_proj(), self.v_proj()))

    def attend(self, qkv: ops.Node, rope: ops.Rope | None, **op_fields: Any) -> ops.Attention:
        """`op_fields` set further fields of `ops.Attention`, such as `window` or `scale`."""
        op_fields.setdefault(
            "kv_scales", ops.KvScales(self.module, self.kv_heads, self.total_kv_heads)
        )
        return ops.Attention(
            qkv,
            heads=len(self.query_heads),
            kv_heads=len(self.kv_heads),
            head_dim=self.head_dim,
            rope=rope,
            **op_fields,
        )

    def _from_q_proj(self, offset: int, interleaved: bool) -> ops.Projection:
        stride = 2 * self.head_dim if self.gated else self.head_dim
        starts = head_rows(self.query_heads, stride)[offset::stride]
        return self._project("q_proj", self.total_heads * stride, starts, interleaved)

    def _project(self, name: str, outputs: int, starts: range, interleaved: bool) -> ops.Projection:
        """Returns the rows of the heads that begin at `starts`."""
        if interleaved:
            rows = [part for start in starts for part in deinterleaved_rows(start, self.head_dim)]
        elif starts.step == self.head_dim:
            rows = [range(starts.start, starts.stop)]
        else:
            rows = [range(start, start + self.head_dim) for start in starts]
        module = f"{self.module}.{name}"
        return projection(module, outputs, self.hidden_size, rows=rows, bias=self.bias)

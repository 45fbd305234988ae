"""The ops that the Triton back end runs. The planner reads this without torch or Triton."""

from kvrelay.graph import ops

SUPPORTED_OPS: frozenset[type[ops.Op]] = frozenset(
    {
        ops.Embed,
        ops.Add,
        ops.Multiply,
        ops.Scale,
        ops.Activation,
        ops.RmsNorm,
        ops.Linear,
        ops.SwiGlu,
        ops.Gate,
        ops.Experts,
        ops.Attention,
        ops.LatentAttention,
        ops.DeltaNet,
        ops.SampledRows,
        ops.AllReduce,
        ops.AllGather,
    }
)

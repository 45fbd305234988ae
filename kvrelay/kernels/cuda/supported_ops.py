"""The ops that the Triton back end runs. The planner reads this without torch or Triton."""

from kvrelay.graph import ops

SUPPORTED_OPS: frozenset[type[ops.Op]] = frozenset(
    {
        ops.Embed,
        ops.Concat,
        ops.Add,
        ops.Multiply,
        ops.Scale,
        ops.SoftCap,
        ops.Activation,
        ops.RmsNorm,
        ops.SumSquares,
        ops.SectionNorm,
        ops.Linear,
        ops.SwiGlu,
        ops.Gate,
        ops.Experts,
        ops.Attention,
        ops.Indexer,
        ops.LatentAttention,
        ops.DeltaNet,
        ops.SampledRows,
        ops.AllReduce,
        ops.AllGather,
    }
)

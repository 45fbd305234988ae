"""The ops that the native CPU back end runs. Each has a handler in handlers.py."""

from kvrelay.graph import ops

SUPPORTED_OPS: frozenset[type[ops.Op]] = frozenset(
    {
        ops.Activation,
        ops.Add,
        ops.AllGather,
        ops.AllReduce,
        ops.Attention,
        ops.Concat,
        ops.DeltaNet,
        ops.Embed,
        ops.Experts,
        ops.Gate,
        ops.Indexer,
        ops.Input,
        ops.LatentAttention,
        ops.Linear,
        ops.Multiply,
        ops.Output,
        ops.RmsNorm,
        ops.SampledRows,
        ops.Scale,
        ops.SectionNorm,
        ops.SoftCap,
        ops.SumSquares,
        ops.SwiGlu,
    }
)

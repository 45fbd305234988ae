"""How many processes share a model, and what starts them."""

from dataclasses import dataclass

from kvrelay.config.options import Options, flag, whole

_MOST_RANKS = 128


@dataclass(frozen=True)
class RankOptions(Options):
    """A worker's ranks."""

    tensor_parallel_size: int = flag(
        1, "ranks that share each layer", whole(1, _MOST_RANKS), aliases=["-tp"]
    )
    enable_expert_parallel: bool = flag(False, "give each rank whole experts", aliases=["-ep"])


@dataclass(frozen=True)
class ParallelOptions(RankOptions):
    """Parallelism."""

    prefill_tensor_parallel_size: int | None = flag(
        None, "the same, for prefill workers only", whole(1, _MOST_RANKS)
    )
    decode_tensor_parallel_size: int | None = flag(
        None, "the same, for decode workers only", whole(1, _MOST_RANKS)
    )
    data_parallel_size: int = flag(
        1, "copies of all the workers, behind one router", whole(1, 1024), aliases=["-dp"]
    )
    distributed_executor_backend: str = flag(
        "mp", "mp runs the workers on this host, and ray on a Ray cluster", choices=["mp", "ray"]
    )

    def of_role(self, role: str) -> RankOptions:
        prefill, decode = self.prefill_tensor_parallel_size, self.decode_tensor_parallel_size
        size = (prefill if role == "prefill" else decode) or self.tensor_parallel_size
        return RankOptions(size, self.enable_expert_parallel)

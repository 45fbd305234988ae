"""How many processes share a model, and what starts them."""

from typing import Literal

from kvrelay.config.listen import LOOPBACK, MAX_PORT
from kvrelay.config.options import MAX_INT, Options, flag

MAX_WORKERS = 1024
_MAX_RANKS = 128


class RankOptions(Options):
    """Parallelism.

    These options say how one worker is sharded over its ranks.
    """

    tensor_parallel_size: int = flag(
        1, "ranks that share each layer", ge=1, le=_MAX_RANKS, aliases=["-tp"]
    )
    enable_expert_parallel: bool = flag(False, "give each rank whole experts", aliases=["-ep"])


class ParallelOptions(RankOptions):
    """Parallelism.

    These options are for all the workers that `serve` starts.
    """

    prefill_tensor_parallel_size: int | None = flag(
        None, "--tensor-parallel-size, for prefill workers only", ge=1, le=_MAX_RANKS
    )
    decode_tensor_parallel_size: int | None = flag(
        None, "--tensor-parallel-size, for decode workers only", ge=1, le=_MAX_RANKS
    )
    data_parallel_size: int = flag(
        1, "copies of all the workers, behind one router", ge=1, le=MAX_WORKERS, aliases=["-dp"]
    )
    distributed_executor_backend: Literal["mp", "ray"] = flag(
        "mp", "mp runs the workers on this host, and ray on a Ray cluster"
    )

    def of_role(self, role: str) -> RankOptions:
        """Returns how a worker of this role is sharded."""
        if role == "prefill":
            size_for_role = self.prefill_tensor_parallel_size
        else:
            size_for_role = self.decode_tensor_parallel_size
        # The planner also asks about sizes that no flag would take, so these are not validated.
        return RankOptions.model_construct(
            tensor_parallel_size=size_for_role or self.tensor_parallel_size,
            enable_expert_parallel=self.enable_expert_parallel,
        )


class NodeOptions(Options):
    """A worker on several hosts."""

    nnodes: int = flag(1, "hosts that its ranks are spread over", ge=1, le=MAX_INT)
    node_rank: int = flag(0, "which of them this is; 0 serves", ge=0, le=MAX_INT)
    master_addr: str = flag(LOOPBACK, "where node 0 is", metavar="HOST")
    master_port: int = flag(29501, "where the ranks meet on node 0", ge=1, le=MAX_PORT)

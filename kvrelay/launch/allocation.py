"""Where each of `serve`'s workers runs: on which cores and GPUs, or in which bundles on Ray."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from kvrelay.kernels.choice import NATIVE
from kvrelay.kernels.cpu.core_sharing import core_sharing_environments
from kvrelay.kernels.cuda.gpus import gpu_environment
from kvrelay.launch.checks import CheckedModel
from kvrelay.launch.host import physical_cores, share_cores
from kvrelay.launch.ray.cluster import RayCluster
from kvrelay.launch.spawn import KVRELAY
from kvrelay.preflight.environment.temp_folder import private_folder


@dataclass(frozen=True)
class Allocation:
    """What one service runs on."""

    description: str = ""  # For the summary, such as "on CPU 0-3".
    launcher: Sequence[str] = KVRELAY  # What comes before the service's name on its command line.
    cores: list[int] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def allocate_on_ray(checked: CheckedModel, ray: RayCluster) -> list[Allocation]:
    rank_counts = _rank_counts(checked)
    ray.reserve(sum(rank_counts))
    return [
        Allocation(description=f"on Ray ({count} ranks)", launcher=ray.next_launcher(count))
        for count in rank_counts
    ]


def allocate_here(checked: CheckedModel, *, borrow_cores: bool) -> list[Allocation]:
    """Gives every rank of every worker an equal share of this host's cores, and a GPU in turn."""
    rank_counts = _rank_counts(checked)
    gpus = checked.plan.inputs.hardware.gpus
    cores_by_rank = share_cores(physical_cores(), sum(rank_counts))

    allocations = []
    first_rank = 0
    for count in rank_counts:
        ranks = range(first_rank, first_rank + count)
        cores = sorted({core for rank in ranks for core in cores_by_rank[rank]})
        if gpus:
            description = f"on GPU {_format_numbers([rank % gpus for rank in ranks])}"
            environment = gpu_environment(first_rank, gpus)
        else:
            description = f"on CPU {_format_numbers(cores)}"
            environment = {}
        allocations.append(Allocation(description, cores=cores, environment=environment))
        first_rank += count

    can_borrow = (
        checked.kernels in NATIVE
        and len(rank_counts) > 1
        and all(count == 1 for count in rank_counts)
        and not share_a_core(allocations)
    )
    return _with_core_borrowing(allocations) if borrow_cores and can_borrow else allocations


def prefill_cores(checked: CheckedModel, allocations: Sequence[Allocation]) -> list[int]:
    cores = []
    for role, allocation in zip(checked.plan.roles, allocations, strict=True):
        if role == "prefill":
            cores += allocation.cores
    return cores


def share_a_core(allocations: Sequence[Allocation]) -> bool:
    cores = [core for allocation in allocations for core in allocation.cores]
    return len(set(cores)) < len(cores)


def _rank_counts(checked: CheckedModel) -> list[int]:
    """Returns each worker's number of ranks."""
    return [checked.plan.sizes[role].ranks for role in checked.plan.roles]


def _with_core_borrowing(allocations: list[Allocation]) -> list[Allocation]:
    """Adds the variables with which each worker may use its neighbour's idle cores."""
    with private_folder() as folder:
        environments = core_sharing_environments(
            folder / "cores", [allocation.cores for allocation in allocations]
        )
    return [
        replace(allocation, environment=environment)
        for allocation, environment in zip(allocations, environments, strict=True)
    ]


def _format_numbers(numbers: list[int]) -> str:
    """Returns "0-3" for a run of more than two numbers, and otherwise the likes of "0+2"."""
    is_run = max(numbers) - min(numbers) == len(numbers) - 1
    if is_run and len(numbers) > 2:
        return f"{min(numbers)}-{max(numbers)}"
    return "+".join(map(str, sorted(numbers)))

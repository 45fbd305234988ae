"""Where each of `serve`'s workers runs: on which cores and cards, or in which places on Ray."""

from dataclasses import dataclass, field, replace
from itertools import accumulate, chain
from pathlib import Path

from kvrelay.kernels.choice import NATIVE
from kvrelay.kernels.cpu.lending import form_ring
from kvrelay.kernels.cuda.gpus import gpu_environment
from kvrelay.launch.checks import Checked
from kvrelay.launch.host import physical_cores, share_cores
from kvrelay.launch.ray.cluster import RayCluster
from kvrelay.launch.spawn import KVRELAY


@dataclass(frozen=True)
class Allocation:
    description: str = ""
    launcher: list[str] = field(default_factory=lambda: KVRELAY)
    cores: list[int] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)


def _ranks(checked: Checked) -> list[int]:
    return [checked.plan.sizes[role].ranks for role in checked.plan.roles]


def allocate_on_ray(checked: Checked, cluster: RayCluster) -> list[Allocation]:
    cluster.place(sum(ranks := _ranks(checked)))
    return [Allocation(f"on Ray ({count} ranks)", cluster.launcher(count)) for count in ranks]


def allocate_here(checked: Checked, folder: Path, *, borrow_cores: bool) -> list[Allocation]:
    ranks, gpus = _ranks(checked), checked.plan.setup.hardware.gpus
    by_rank, places = share_cores(physical_cores(), sum(ranks)), []
    for count, end in zip(ranks, accumulate(ranks), strict=True):
        cores = sorted(set(chain(*by_rank[end - count : end])))
        place = Allocation(f"on CPU {_spell(cores)}", cores=cores)
        if gpus:
            own = _spell([rank % gpus for rank in range(end - count, end)])
            place = Allocation(f"on GPU {own}", KVRELAY, cores, gpu_environment(end - count, gpus))
        places.append(place)
    lone_ranks = 1 < len(ranks) == sum(ranks)
    if not (borrow_cores and checked.kernels in NATIVE and lone_ranks) or share_a_core(places):
        return places
    ring = form_ring(folder / "cores", [place.cores for place in places])
    return [replace(place, environment=own) for place, own in zip(places, ring, strict=True)]


def beside_prefill(checked: Checked, places: list[Allocation]) -> Allocation:
    """For the router, the gateway and Redis. On decode's cores they would make its gaps uneven."""
    pairs = zip(checked.plan.roles, places, strict=True)
    return Allocation(
        cores=[core for role, place in pairs if role == "prefill" for core in place.cores]
    )


def share_a_core(places: list[Allocation]) -> bool:
    cores = [core for place in places for core in place.cores]
    return len(set(cores)) < len(cores)


def _spell(numbers: list[int]) -> str:
    if len(numbers) > 2 and max(numbers) - min(numbers) == len(numbers) - 1:
        return f"{min(numbers)}-{max(numbers)}"
    return "+".join(map(str, sorted(numbers)))

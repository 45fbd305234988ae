"""Reserves room for every rank of every worker at once, or says why that cannot be done."""

import logging
import os
import secrets
from dataclasses import replace
from typing import Any

from pydantic import BaseModel

from kvrelay.config.commands import ServeConfig
from kvrelay.config.engine import EngineOptions
from kvrelay.errors import StartError
from kvrelay.launch.spawn import PYTHON
from kvrelay.preflight.memory.hardware import Hardware, this_machine

_RESERVE_TIMEOUT_S = 30
_HARDWARE_TIMEOUT_S = 60
_MAX_NODES_SHOWN = 10
# Ray would hide the GPUs from a task that holds none.
_SEE_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


class Bundle(BaseModel):
    """The GPU or CPU that is reserved for one rank."""

    index: int  # In the placement group.
    # These two decide the rank's share of its node's cores.
    index_on_node: int
    bundles_on_node: int


class WorkerReservation(BaseModel):
    """What a worker's proxy needs to find the bundles of its ranks."""

    ray_address: str
    name: str  # Of both the namespace and the placement group.
    resource: str  # "GPU" or "CPU"
    bundles: list[Bundle]


def connect(address: str | None, namespace: str) -> Any:
    """Joins a Ray cluster, and returns the `ray` module, which is an optional dependency."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise StartError("Ray is not installed. Install kvrelay with its [ray] extra.") from None
    try:
        ray.init(address, namespace=namespace, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray's errors share no base class.
        raise StartError(f"No Ray cluster could be reached: {error}") from None
    return ray


class RayCluster:
    """The connection of `serve` to Ray, which owns the placement group of all the ranks."""

    def __init__(self, config: ServeConfig) -> None:
        self._config = config
        self._name = f"kvrelay-{secrets.token_hex(4)}"
        self._ray = connect(None, self._name)
        self.address = str(self._ray.util.get_node_ip_address())
        has_gpus = bool(self._ray.cluster_resources().get("GPU"))
        uses_gpus = config.device == "cuda" or (config.device == "auto" and has_gpus)
        self._resource = "GPU" if uses_gpus else "CPU"
        self._unassigned_bundles: list[Bundle] = []

    def check_capacity(self) -> str | None:
        """Raises StartError if the ranks outnumber the free GPUs or CPUs.

        If they do so only with the default prefill worker, it returns a notice instead, and serving
        must be colocated.
        """
        prefill_workers = self._config.prefill_workers
        decode_workers = self._config.decode_workers
        free = sum(self._free_by_node().values())
        needed = self._count_ranks(
            prefill_workers=1 if prefill_workers is None else prefill_workers,
            decode_workers=decode_workers or 1,
        )
        if needed <= free:
            return None
        if prefill_workers is not None or decode_workers is not None:
            raise self._refusal(needed)
        needed_colocated = self._count_ranks(prefill_workers=0, decode_workers=1)
        if needed_colocated > free:
            raise self._refusal(needed_colocated, f" ({needed} with separate prefill workers)")
        return (
            f"Separate prefill workers would take {needed} {self._resource}s, and {free} are free, "
            "so serving is colocated."
        )

    def hardware(self) -> Hardware:
        """Returns the cluster as one machine, as if every node were like the one with most room."""
        free_by_node = self._free_by_node()
        roomiest_node = max(free_by_node, key=lambda node: free_by_node[node])
        found = self._hardware_of(roomiest_node)
        if found.gpus or found.host is None:
            return replace(found, gpus=sum(free_by_node.values()), host=None)
        nodes_with_room = [node for node, free in free_by_node.items() if free]
        usable_bytes = found.host.usable_bytes * len(nodes_with_room)
        return replace(found, host=found.host._replace(usable_bytes=usable_bytes))

    def reserve(self, ranks: int) -> None:
        """Reserves a bundle for each rank, on as few nodes as Ray can."""
        util = self._ray.util
        group = util.placement_group([{self._resource: 1}] * ranks, "PACK", name=self._name)
        if not group.wait(_RESERVE_TIMEOUT_S):
            util.remove_placement_group(group)
            raise self._refusal(ranks)
        node_of_bundle = util.placement_group_table(group)["bundles_to_node_id"]
        # Bundles are handed out node by node, so that a worker's ranks are neighbours.
        for node in sorted(set(node_of_bundle.values())):
            indices = [index for index in node_of_bundle if node_of_bundle[index] == node]
            self._unassigned_bundles += [
                Bundle(index=index, index_on_node=index_on_node, bundles_on_node=len(indices))
                for index_on_node, index in enumerate(indices)
            ]

    def next_launcher(self, ranks: int) -> list[str]:
        """Assigns bundles to the next worker, and returns the command that starts its proxy."""
        reservation = WorkerReservation(
            ray_address=self._ray.get_runtime_context().gcs_address,
            name=self._name,
            resource=self._resource,
            bundles=self._unassigned_bundles[:ranks],
        )
        del self._unassigned_bundles[:ranks]
        return [*PYTHON, "-m", "kvrelay.launch.ray.proxy", reservation.model_dump_json()]

    def _hardware_of(self, node: str) -> Hardware:
        strategies = self._ray.util.scheduling_strategies
        task = self._ray.remote(this_machine).options(
            num_cpus=0,
            scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(node, soft=False),
            runtime_env=_SEE_ALL_GPUS,
        )
        try:
            answer = task.remote(self._config.extract(EngineOptions))
            hardware: Hardware = self._ray.get(answer, timeout=_HARDWARE_TIMEOUT_S)
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise StartError(
                f"A Ray node cannot run kvrelay. Is it installed there? {cause}"
            ) from None
        return hardware

    def _count_ranks(self, *, prefill_workers: int, decode_workers: int) -> int:
        prefill_ranks = prefill_workers * self._config.of_role("prefill").tensor_parallel_size
        decode_ranks = decode_workers * self._config.of_role("decode").tensor_parallel_size
        return self._config.data_parallel_size * (prefill_ranks + decode_ranks)

    def _free_by_node(self) -> dict[str, int]:
        available = self._ray._private.state.available_resources_per_node()
        return {node: int(free.get(self._resource, 0)) for node, free in available.items()}

    def _refusal(self, needed: int, remark: str = "") -> StartError:
        free_by_node = self._free_by_node()
        heading = (
            f"This deployment needs {needed} {self._resource}s{remark}, "
            f"and the Ray cluster has {sum(free_by_node.values())} free:"
        )
        node_lines = []
        for node in self._ray.nodes():
            if node["Alive"]:
                name = f"{node['NodeManagerAddress']} (node {node['NodeID'][:8]})"
                free = free_by_node.get(node["NodeID"], 0)
                total = int(node["Resources"].get(self._resource, 0))
                node_lines.append(f"  {name}: {free} of {total} free")
        hidden = len(node_lines) - _MAX_NODES_SHOWN
        if hidden > 1:
            node_lines[_MAX_NODES_SHOWN:] = [f"  and {hidden} more nodes"]
        advice = "Add nodes, or lower --tensor-parallel-size or --data-parallel-size."
        return StartError("\n".join([heading, *node_lines, advice]))

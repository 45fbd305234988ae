"""Places every rank of every worker at once, on any nodes, or says why that cannot be done."""

import argparse
import json
import logging
import os
import secrets
import sys
from dataclasses import replace
from typing import Any

from kvrelay.config.engine import EngineOptions
from kvrelay.config.options import read
from kvrelay.config.parallel import ParallelOptions
from kvrelay.errors import StartError
from kvrelay.preflight.memory.hardware import Hardware, this_machine

_PLACING_S = 30
# Ray would hide the cards from a task that holds none.
_SEES_ALL_GPUS = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}


def connect(address: str | None, namespace: str) -> Any:
    """Returns the module."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise StartError("Ray is not installed. Install kvrelay with its [ray] extra.") from None
    try:
        ray.init(address, namespace=namespace, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # its errors share no base class
        raise StartError(f"No Ray cluster could be reached: {error}") from None
    return ray


class RayCluster:
    def __init__(self, args: argparse.Namespace) -> None:
        self._name = f"kvrelay-{secrets.token_hex(4)}"
        self._ray = ray = connect(None, self._name)
        self._engine, self._parallel = read(args, EngineOptions), read(args, ParallelOptions)
        has_gpus = ray.cluster_resources().get("GPU") and self._engine.device != "cpu"
        self._unit = "GPU" if has_gpus or self._engine.device == "cuda" else "CPU"
        self.address = str(ray.util.get_node_ip_address())
        self._bundles: list[tuple[int, int, int]] = []  # bundle, place on its node, and of how many

    def fit(self, prefill_workers: int | None, decode_workers: int | None) -> str:
        """Raises StartError if the ranks outnumber what is free. Returns a notice if they do so
        only with a prefill worker that nobody asked for.
        """
        free, decodes = sum(self._free().values()), decode_workers or 1
        needed = self._ranks(1 if prefill_workers is None else prefill_workers, decodes)
        if needed <= free:
            return ""
        if (prefill_workers, decode_workers) != (None, None):
            raise self._refusal(needed)
        if (colocated := self._ranks(0, 1)) > free:
            raise self._refusal(colocated, f" ({needed} with separate prefill workers)")
        return (
            f"Separate prefill workers would take {needed} {self._unit}s, and {free} are free, "
            "so serving is colocated."
        )

    def hardware(self) -> Hardware:
        """As if every node were like the one with the most room."""
        free = self._free()
        node = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
            max(free, key=free.__getitem__), soft=False
        )
        look = self._ray.remote(this_machine).options(
            num_cpus=0, scheduling_strategy=node, runtime_env=_SEES_ALL_GPUS
        )
        try:
            found: Hardware = self._ray.get(look.remote(self._engine), timeout=2 * _PLACING_S)
        except self._ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise StartError(
                f"A Ray node cannot run kvrelay. Is it installed there? {cause}"
            ) from None
        if found.gpus or found.host is None:
            return replace(found, gpus=sum(free.values()), host=None)
        usable_bytes = found.host.usable_bytes * sum(map(bool, free.values()))
        return replace(found, host=found.host._replace(usable_bytes=usable_bytes))

    def place(self, ranks: int) -> None:
        util = self._ray.util
        group = util.placement_group([{self._unit: 1}] * ranks, "PACK", self._name)
        if not group.wait(_PLACING_S):
            util.remove_placement_group(group)
            raise self._refusal(ranks)
        nodes = util.placement_group_table(group)["bundles_to_node_id"]
        for node in sorted(set(nodes.values())):  # so that a worker's ranks are neighbours
            here = [bundle for bundle in nodes if nodes[bundle] == node]
            self._bundles += [(bundle, index, len(here)) for index, bundle in enumerate(here)]

    def launcher(self, ranks: int) -> list[str]:
        """What to put before the next worker's arguments, to have it run in its places."""
        bundles, self._bundles = self._bundles[:ranks], self._bundles[ranks:]
        job = [self._ray.get_runtime_context().gcs_address, self._name, self._unit, bundles]
        return [sys.executable, "-P", "-m", "kvrelay.launch.ray.proxy", json.dumps(job)]

    def _ranks(self, prefills: int, decodes: int) -> int:
        prefill, decode = (
            self._parallel.of_role(r).tensor_parallel_size for r in ("prefill", "decode")
        )
        return self._parallel.data_parallel_size * (prefills * prefill + decodes * decode)

    def _free(self) -> dict[str, int]:
        by_node = self._ray._private.state.available_resources_per_node()
        return {node: int(free.get(self._unit, 0)) for node, free in by_node.items()}

    def _refusal(self, needed: int, remark: str = "") -> StartError:
        free, unit = self._free(), self._unit
        nodes = [
            f"  {node['NodeManagerAddress']} (node {node['NodeID'][:8]}): "
            f"{free.get(node['NodeID'], 0)} of {int(node['Resources'].get(unit, 0))} free"
            for node in self._ray.nodes()
            if node["Alive"]
        ]
        heading = (
            f"This deployment needs {needed} {unit}s{remark}, "
            f"and the Ray cluster has {sum(free.values())} free:"
        )
        shown = nodes if len(nodes) <= 11 else [*nodes[:10], f"  and {len(nodes) - 10} more nodes"]
        advice = "Add nodes, or lower --tensor-parallel-size or --data-parallel-size."
        return StartError("\n".join([heading, *shown, advice]))

"""Sizes the pools of one worker as it starts, from the memory of its own machine."""

from dataclasses import replace

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import ParallelOptions
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model
from kvrelay.preflight.memory.advice import refusal
from kvrelay.preflight.memory.hardware import Hardware, this_machine
from kvrelay.preflight.memory.plan import PlanInputs, Planner
from kvrelay.preflight.memory.pools import WorkerSize


def size_worker(
    model: Model, options: EngineOptions, weights: WeightLoader, hosts: int = 1
) -> WorkerSize:
    """Sizes a worker whose ranks are on this many hosts. Raises StartError if it does not fit."""
    shard = model.shard
    parallel = ParallelOptions(
        tensor_parallel_size=shard.size,
        enable_expert_parallel=shard.expert_parallel,
    )
    # A worker's role does not change its size, so it is planned as a lone decode worker.
    inputs = PlanInputs(
        options,
        parallel,
        _hardware_of_all_hosts(options, hosts, ranks=shard.size),
        prefill_workers=0,
        decode_workers=1,
        with_other_services=False,
    )
    planner = Planner(model, weights, options.method)
    plan = planner.settle(inputs)
    if not plan.fits:
        raise refusal(planner, plan)
    return plan.sizes["decode"]


def _hardware_of_all_hosts(options: EngineOptions, hosts: int, ranks: int) -> Hardware:
    """Takes the other hosts to have as much memory as this one, and the same kind of GPU."""
    hardware = this_machine(options)
    if hardware.host:
        all_memory = hardware.host._replace(usable_bytes=hosts * hardware.host.usable_bytes)
        hardware = replace(hardware, host=all_memory)
    if hardware.gpus:
        hardware = hardware.with_gpus(max(hardware.gpus, ranks))
    return hardware

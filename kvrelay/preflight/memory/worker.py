"""The pools of one worker, on the machine where it starts."""

from dataclasses import replace

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import ParallelOptions
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model
from kvrelay.preflight.memory.advice import refusal
from kvrelay.preflight.memory.hardware import this_machine
from kvrelay.preflight.memory.plan import Planner, Setup
from kvrelay.preflight.memory.pools import WorkerSize


def size_worker(
    model: Model, options: EngineOptions, weights: WeightLoader, hosts: int = 1
) -> WorkerSize:
    """For all the ranks of `model.shard` together. Raises StartError if they do not fit."""
    hardware, shard = this_machine(options), model.shard
    if host := hardware.host:  # the others are taken to be like this one
        hardware = replace(hardware, host=host._replace(usable_bytes=hosts * host.usable_bytes))
    if hardware.gpus:  # its other ranks may be on other hosts, with cards like these
        hardware = hardware.with_gpus(max(hardware.gpus, shard.size))
    parallel = ParallelOptions(
        tensor_parallel_size=shard.size,
        enable_expert_parallel=shard.expert_parallel,
    )
    planner = Planner(model, weights, options.method)
    plan = planner.settle(Setup(options, parallel, hardware, 0, 1, with_front=False))
    if not plan.fits:
        raise refusal(planner, plan)
    return plan.sizes["decode"]

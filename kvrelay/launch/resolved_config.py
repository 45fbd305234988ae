"""What `serve` and `plan` both make of their flags."""

import argparse
from dataclasses import fields, replace

from kvrelay.config.engine import EngineOptions
from kvrelay.config.options import read
from kvrelay.config.parallel import ParallelOptions
from kvrelay.kernels.choice import why_no_cuda
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.preflight.memory.advice import disaggregation_needs
from kvrelay.preflight.memory.hardware import Hardware, this_machine
from kvrelay.preflight.memory.plan import Plan, Planner, Setup

_GPU_ONLY = ("gpu_memory_utilization", "cpu_offload_gb", "offload_backend", "enforce_eager")


def read_setup(args: argparse.Namespace, hardware: Hardware | None = None) -> Setup:
    """For this machine, unless another is given."""
    engine = read(args, EngineOptions)
    if hardware and hardware.gpus:
        engine = replace(engine, device="cuda")
    counts = (args.prefill_workers, args.decode_workers)
    return Setup(engine, read(args, ParallelOptions), hardware or this_machine(engine), *counts)


def notes(planner: Planner, plan: Plan) -> list[str]:
    """Where what would happen differs from what the flags might suggest."""
    setup, parallel = plan.setup, plan.setup.parallel
    lines = [] if setup.hardware.gpus else _cpu_notes(plan)
    if parallel.enable_expert_parallel and parallel.data_parallel_size > 1:
        lines.append(
            "Experts are sharded within each data-parallel copy. vLLM shards them across all "
            "copies, and so holds fewer on a GPU."
        )
    if not plan.fits:
        return lines
    needs = disaggregation_needs(planner, plan) if plan.fell_back else ""
    if setup.lacks_gpus_for_prefill:
        shared = planner.plan(replace(setup, prefill_workers=1))
        to_share = " With --prefill-workers 1, the workers share GPUs." if shared.fits else ""
        cause = "There is no GPU left for a prefill worker"
        lines.append(f"{cause}, so serving is colocated. {needs}".strip() + to_share)
    elif plan.fell_back:
        lines.append(f"Two replicas do not fit, so serving is colocated. {needs}".strip())
    if plan.is_cut_short:
        lines.append(
            f"Memory limits the context to {plan.context_tokens:,} of the model's "
            f"{plan.max_model_len:,} tokens."
        )
    if plan.sharing > 1:
        lines.append(f"{plan.sharing} workers share a GPU: they split its memory, and take turns.")
    return lines


def _cpu_notes(plan: Plan) -> list[str]:
    engine = plan.setup.engine
    changed = [f.name for f in fields(engine) if getattr(engine, f.name) != f.default]
    idle = ", ".join(f"--{name.replace('_', '-')}" for name in changed if name in _GPU_ONLY)
    ignored = [f"Without effect on the CPU: {idle}."] if idle else []
    expected_gpu = idle or not plan.fits or plan.setup.ranks("decode") > 1
    if (engine.device, engine.kernels) == ("auto", "auto") and (expected_gpu or visible_gpus()):
        return [" ".join([f"This is for the CPU, since {why_no_cuda()}.", *ignored])]
    return ignored

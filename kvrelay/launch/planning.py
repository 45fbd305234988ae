"""What `serve` and `plan` both make of their config: the planner's input, and notes on its plan."""

from dataclasses import replace

from kvrelay.config.commands import ServeConfig
from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import ParallelOptions
from kvrelay.kernels.choice import why_no_cuda
from kvrelay.kernels.cuda.gpus import visible_gpus
from kvrelay.preflight.memory.advice import disaggregation_needs
from kvrelay.preflight.memory.hardware import Hardware, this_machine
from kvrelay.preflight.memory.host import gib
from kvrelay.preflight.memory.plan import MemoryPlan, PlanInputs, Planner

_GPU_ONLY_FIELDS = ("gpu_memory_utilization", "cpu_offload_gb", "offload_backend", "enforce_eager")


def read_plan_inputs(config: ServeConfig, hardware: Hardware | None = None) -> PlanInputs:
    """Returns what to plan for: on this machine, unless other hardware is given."""
    engine = config.extract(EngineOptions)
    if hardware and hardware.gpus:
        engine = engine.with_changes(device="cuda")
    return PlanInputs(
        engine=engine,
        parallel=config.extract(ParallelOptions),
        hardware=hardware or this_machine(engine),
        prefill_workers=config.prefill_workers,
        decode_workers=config.decode_workers,
        may_transfer_kv=not config.colocated,
        gateways=config.api_server_count,
    )


def notes(planner: Planner, plan: MemoryPlan) -> list[str]:
    """Returns a line for each way in which the plan differs from what the flags might suggest."""
    parallel = plan.inputs.parallel
    lines = [] if plan.inputs.hardware.gpus else _cpu_notes(plan)
    if parallel.enable_expert_parallel and parallel.data_parallel_size > 1:
        lines.append(_expert_sharding_note(planner, plan))
    if not plan.fits:
        return lines
    lines += _colocation_notes(planner, plan)
    lines += _pool_notes(plan)
    lines += _disk_notes(plan)
    if plan.workers_per_gpu > 1:
        lines.append(
            f"{plan.workers_per_gpu} workers share a GPU: they split its memory, and take turns."
        )
    return lines


def _expert_sharding_note(planner: Planner, plan: MemoryPlan) -> str:
    """Says how -dp with -ep differs from vLLM's, and gives the flags for its layout if they fit."""
    note = (
        "Experts are sharded within each data-parallel copy. vLLM shards them across all copies, "
        "and so holds fewer on a GPU."
    )
    parallel = plan.inputs.parallel
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    one_copy = parallel.with_changes(tensor_parallel_size=ranks, data_parallel_size=1)
    has_size_by_role = parallel.prefill_tensor_parallel_size or parallel.decode_tensor_parallel_size
    if has_size_by_role or not planner.settle(replace(plan.inputs, parallel=one_copy)).fits:
        return note
    return (
        f"{note} --tensor-parallel-size {ranks} --data-parallel-size 1 shards them as vLLM does, "
        "and fits."
    )


def context_limit(plan: MemoryPlan) -> str:
    """Names what decides the size of the pools, for a context that they cut short."""
    engine = plan.inputs.engine
    if engine.kv_cache_tokens:
        return "--kv-cache-tokens"
    return "--kv-cache-memory-bytes" if engine.kv_cache_memory_bytes else "memory"


def _pool_notes(plan: MemoryPlan) -> list[str]:
    engine = plan.inputs.engine
    lines = []
    if plan.context_tokens < plan.max_model_len and not engine.kv_cache_tokens:
        lines.append(
            f"{context_limit(plan).capitalize()} limits the context to {plan.context_tokens:,} of "
            f"the model's {plan.max_model_len:,} tokens."
        )
    default_utilization = EngineOptions.model_fields["gpu_memory_utilization"].default
    sets_utilization = engine.gpu_memory_utilization != default_utilization
    if engine.kv_cache_memory_bytes and sets_utilization and plan.inputs.hardware.gpus:
        lines.append("--gpu-memory-utilization has no effect beside --kv-cache-memory-bytes.")
    return lines


def _disk_notes(plan: MemoryPlan) -> list[str]:
    """A folder that cannot be written is left to the workers, which log the exact cause."""
    disk = plan.inputs.hardware.disk
    if not (disk and disk.is_writable):
        return []
    engine = plan.inputs.engine
    lines = []
    if disk.room_bytes < engine.disk_tier_bytes:
        lines.append(
            f"{engine.kv_disk_cache} has room for {gib(disk.room_bytes)}, so the disk cache will "
            f"stay below its limit of {gib(engine.disk_tier_bytes)}."
        )
    if disk.in_memory:
        lines.append(
            f"{engine.kv_disk_cache} is on a tmpfs, so the disk cache counts as memory, and will "
            "not outlast a reboot."
        )
    return lines


def _colocation_notes(planner: Planner, plan: MemoryPlan) -> list[str]:
    """Says why serving is colocated, if the user did not ask for that."""
    lacks_gpus = plan.inputs.lacks_gpus_for_prefill
    if not (lacks_gpus or plan.fell_back):
        return []
    if lacks_gpus:
        cause = "There is no GPU left for a prefill worker"
    elif plan.inputs.engine.host_tier_bytes:
        cause = "Two replicas do not fit, each with its own --kv-offloading-size"
    else:
        cause = "Two replicas do not fit"
    sentences = [f"{cause}, so serving is colocated."]
    if plan.fell_back:
        sentences.append(disaggregation_needs(planner, plan))
    if lacks_gpus and planner.plan(replace(plan.inputs, prefill_workers=1)).fits:
        sentences.append("With --prefill-workers 1, the workers share GPUs.")
    return [" ".join(filter(None, sentences))]


def _cpu_notes(plan: MemoryPlan) -> list[str]:
    """Says why the plan is for the CPU, if the user seems to expect a GPU."""
    engine = plan.inputs.engine
    gpu_only_flags = [
        engine.flag_name(name)
        for name in _GPU_ONLY_FIELDS
        if getattr(engine, name) != EngineOptions.model_fields[name].default
    ]
    sentences = []
    chose_no_device = engine.device == "auto" and engine.kernels == "auto"
    expects_gpu = gpu_only_flags or not plan.fits or plan.inputs.ranks("decode") > 1
    if chose_no_device and (expects_gpu or visible_gpus()):
        sentences.append(f"This is for the CPU, since {why_no_cuda()}.")
    if gpu_only_flags:
        sentences.append(f"Without effect on the CPU: {', '.join(gpu_only_flags)}.")
    return [" ".join(sentences)] if sentences else []

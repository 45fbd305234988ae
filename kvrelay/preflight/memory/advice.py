"""Finds the smallest changes that make a plan fit. Each is planned before it is suggested."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import ParallelOptions
from kvrelay.errors import StartError
from kvrelay.preflight.memory.hardware import Hardware, named_gpus
from kvrelay.preflight.memory.host import GIB, gib
from kvrelay.preflight.memory.plan import MIN_CONTEXT_TOKENS, MemoryPlan, PlanInputs, Planner

_MAX_SUGGESTIONS_HERE = 4  # One more may be for other hardware.
_MAX_RANKS = 64
_MAX_UTILIZATION = 0.95
_SMALL_STEP_TOKENS = 2048
_TOKEN_ROUNDING = 1024
_BYTE_ROUNDING = 1 << 20
_MAX_OFFLOAD_OVERHEAD_GIB = 8  # Offloading itself takes room on the GPU, for its copies.
_TIER_STEPS_PER_GIB = 10
_SUGGESTED_GPU = "H100"  # for a model that is too large for the host
_TENSOR_PARALLEL_FLAGS = (
    "tensor_parallel_size",
    "prefill_tensor_parallel_size",
    "decode_tensor_parallel_size",
)
_DRAWBACKS = {
    "quantization": "It rounds the weights.",
    "kv_cache_dtype": "It rounds the cache.",
    "cpu_offload_gb": "Steps then wait for the bus.",
}


def refusal(planner: Planner, plan: MemoryPlan) -> StartError:
    """Returns the error for a plan that does not fit, with suggestions."""
    fixes = [f"  {sentence}" for sentence in suggestions(planner, plan)]
    return StartError("\n".join([*plan.problems, *fixes]))


def suggestions(planner: Planner, plan: MemoryPlan) -> list[str]:
    """Returns a sentence for each of a few changes that would make the plan fit."""
    if plan.fits:
        return []
    advisor = _Advisor(planner, plan)
    changes = list(islice(advisor.on_this_hardware(), _MAX_SUGGESTIONS_HERE))
    changes += islice(advisor.on_more_gpus(), 1)
    # Even more GPUs are suggested before anything that changes the replies or slows the steps.
    changes.sort(key=lambda change: bool(change.drawbacks))
    return [advisor.describe(change) for change in changes]


def to_disaggregate(planner: Planner, plan: MemoryPlan) -> MemoryPlan | None:
    """Returns a colocated plan with a prefill worker added, and with a GPU for every rank.

    On the CPU the result need not fit, since it is there to say how much memory it would take.
    """
    if not (plan.colocated and plan.fits):
        return None
    hardware = plan.inputs.hardware
    engine = plan.inputs.engine.with_changes(max_model_len=plan.context_tokens)
    inputs = replace(plan.inputs, engine=engine, prefill_workers=1)
    if not hardware.gpus:
        return planner.plan(inputs)
    more_gpus = replace(hardware, gpus=inputs.gpus_to_disaggregate, host=None)
    disaggregated = planner.plan(replace(inputs, hardware=more_gpus))
    return disaggregated if disaggregated.fits else None


def disaggregation_needs(planner: Planner, plan: MemoryPlan) -> str:
    """Returns a sentence on what it would take to disaggregate a colocated plan, or nothing."""
    disaggregated = to_disaggregate(planner, plan)
    if disaggregated is None:
        return ""
    gpus = disaggregated.inputs.hardware.gpus
    needs = []
    if gpus:
        needs.append("1 such GPU" if gpus == 1 else f"{gpus} such GPUs")
    if not gpus or disaggregated.sizes["decode"].offloaded_bytes or disaggregated.tier_bytes:
        needs.append(f"{gib(disaggregated.host_bytes)} of host memory")
    return f"Disaggregation needs {' and '.join(needs)}."


@dataclass(frozen=True)
class _Change:
    """Other values for some flags, and perhaps other hardware."""

    flags: dict[str, Any] = field(default_factory=dict)  # by the names of the options' fields
    hardware: Hardware | None = None

    @property
    def drawbacks(self) -> list[str]:
        return [sentence for flag, sentence in _DRAWBACKS.items() if flag in self.flags]

    def with_flags(self, **flags: Any) -> "_Change":
        return _Change(self.flags | flags, self.hardware)

    def apply(self, inputs: PlanInputs) -> PlanInputs:
        engine_flags = self._flags_among(EngineOptions.field_names())
        parallel_flags = self._flags_among(ParallelOptions.field_names())
        worker_counts = self._flags_among(("prefill_workers", "decode_workers"))
        device = "cuda" if self.hardware else inputs.engine.device
        return replace(
            inputs,
            engine=inputs.engine.with_changes(device=device, **engine_flags),
            parallel=inputs.parallel.with_changes(**parallel_flags),
            hardware=self.hardware or inputs.hardware,
            **worker_counts,
        )

    def command_line(self) -> str:
        words = []
        for name, value in self.flags.items():
            words.append("--" + name.replace("_", "-"))
            if value is not True:
                words.append(str(value).removesuffix(".0"))
        return " ".join(words)

    def _flags_among(self, names: Iterable[str]) -> dict[str, Any]:
        return {name: self.flags[name] for name in names if name in self.flags}


class _Advisor:
    """Tries changes to a plan that does not fit. Planning takes time, so it tries them lazily."""

    def __init__(self, planner: Planner, plan: MemoryPlan) -> None:
        self._planner = planner
        self._plan = plan
        self._inputs = plan.inputs
        # Every change builds on this one, since nothing helps while the context is longer than
        # the model's.
        is_too_long = (plan.inputs.engine.max_model_len or 0) > plan.max_model_len
        self._base = _Change({"max_model_len": plan.max_model_len} if is_too_long else {})

    def on_this_hardware(self) -> Iterator[_Change]:
        """Yields changes that fit, the mildest first."""
        base = self._base
        if base.flags and self._fits(base):
            yield base
            return
        mildest = [
            *self._first_that_fits(self._with_smaller_tiers()),
            *self._first_that_fits(self._resharded(self._parallel_sizes_here())),
            *self._first_that_fits(self._with_other_cache_bytes()),
            *self._first_that_fits(self._shortened(base)),
        ]
        yield from mildest
        yield from self._first_that_fits(self._with_fewer_windows())
        yield from filter(self._fits, self._simple_changes())
        yield from self._first_that_fits(self._quantized(may_shorten=not mildest))
        yield from self._first_that_fits(self._offloaded())

    def on_more_gpus(self) -> Iterator[_Change]:
        """Yields changes that fit on more GPUs than there are, by rising tensor-parallel size."""
        hardware = self._inputs.hardware
        # More GPUs do not help if it is only the tiers that keep the plan from fitting.
        if self._fits(self._without_tiers()) or not (hardware.gpus or self._should_leave_the_cpu()):
            return
        gpu = hardware if hardware.gpus else replace(named_gpus(_SUGGESTED_GPU), gpus=0)
        is_sharded_over_gpus = hardware.gpus and self._plan.sizes
        smallest = min(map(self._inputs.ranks, self._plan.roles)) if is_sharded_over_gpus else 1
        for change in self._resharded(range(smallest, _MAX_RANKS + 1), gpu.gpu_bytes):
            inputs = change.apply(self._inputs)
            gpus_if_shared = inputs.min_gpus(self._plan.roles)
            gpus_if_not_shared = sum(map(inputs.ranks, self._plan.roles))
            for count in sorted({gpus_if_shared, gpus_if_not_shared}):
                candidate = _Change(change.flags, gpu.with_gpus(count))
                if count > hardware.gpus and self._fits(candidate):
                    yield candidate

    def describe(self, change: _Change) -> str:
        plan = self._plan_with(change)
        claim = f"{change.command_line() or 'This command'} fits"
        if change.hardware:
            claim += f" on {change.hardware.gpus} x {change.hardware.gpu_name}"
        if plan.context_tokens < plan.max_model_len:
            claim += f", with a context of {plan.context_tokens:,} tokens"
        if plan.fell_back:
            claim += ", colocated"
        sentences = [f"{claim}.", *change.drawbacks]
        if plan.fell_back and change.hardware:
            sentences.append(disaggregation_needs(self._planner, plan))
        return " ".join(filter(None, sentences))

    def _plan_with(self, change: _Change) -> MemoryPlan:
        return self._planner.plan(change.apply(self._inputs))

    def _fits(self, change: _Change) -> bool:
        """A pool that fits only with a uselessly short context is not worth suggesting."""
        plan = self._plan_with(change)
        given_tokens = self._inputs.engine.kv_cache_tokens or math.inf
        useful_tokens = min(MIN_CONTEXT_TOKENS, self._plan.max_model_len, given_tokens)
        return plan.fits and plan.context_tokens >= useful_tokens

    def _first_that_fits(self, changes: Iterable[_Change]) -> Iterator[_Change]:
        return islice(filter(self._fits, changes), 1)

    def _should_leave_the_cpu(self) -> bool:
        """Says whether the weights alone overflow the host, and no flag insists on the CPU."""
        engine = self._inputs.engine
        size = self._plan.sizes.get("decode")
        if size is None or engine.device != "auto" or engine.kernels != "auto":
            return False
        return size.weight_bytes * size.ranks > self._plan.usable_bytes

    def _parallel_sizes_here(self) -> list[int]:
        """Returns the tensor-parallel sizes to try, the nearest to the one asked for first."""
        asked = max(map(self._inputs.ranks, self._plan.roles))
        gpus = self._inputs.hardware.gpus
        largest = min(gpus, _MAX_RANKS) if gpus else asked  # On a CPU, ranks bring no more memory.
        return sorted(range(1, largest + 1), key=lambda size: abs(math.log(size / asked)))

    def _resharded(self, sizes: Iterable[int], gpu_bytes: int = 0) -> Iterator[_Change]:
        """Yields a change to each tensor-parallel size that could work.

        `gpu_bytes` is the size of a GPU, if the change is for other hardware.
        """
        engine = self._inputs.engine
        parallel = self._inputs.parallel
        gpu_bytes = gpu_bytes or self._inputs.hardware.gpu_bytes
        backend = "cuda" if gpu_bytes else self._inputs.backend
        footprints = self._planner.footprints(engine.method)
        one_rank = parallel.of_role("decode").with_changes(tensor_parallel_size=1)
        try:
            all_weight_bytes = footprints.of(one_rank, backend, engine.storage_dtype).weight_bytes
        except StartError:
            return  # That back end lacks one of the model's ops, so it is no way out.
        rank_bytes = gpu_bytes * self._inputs.gpu_fraction + engine.cpu_offload_gb * GIB
        for size in sizes:
            # These two tests are much quicker than sizing the ranks.
            weights_overflow = gpu_bytes and all_weight_bytes > size * rank_bytes
            if weights_overflow or self._planner.model.config.num_attention_heads % size:
                continue
            differing = [
                flag
                for flag in _TENSOR_PARALLEL_FLAGS
                if getattr(parallel, flag) not in (None, size)
            ]
            change = self._base.with_flags(**dict.fromkeys(differing, size))
            yield change
            if footprints.has_experts and size > 1 and not parallel.enable_expert_parallel:
                # Thin slices of experts are padded, so whole experts may take less room.
                yield change.with_flags(enable_expert_parallel=True)

    def _shortened(self, change: _Change) -> Iterator[_Change]:
        """Lowers --kv-cache-tokens, or else --max-model-len, to what fits without that flag."""
        engine = self._inputs.engine
        if engine.kv_cache_tokens:
            plan = self._plan_with(change.with_flags(kv_cache_tokens=None))
            if plan.fits:
                tokens = min(size.kv_cache_tokens for size in plan.sizes.values())
                yield change.with_flags(kv_cache_tokens=_round_down(tokens))
        elif engine.max_model_len:
            plan = self._plan_with(change.with_flags(max_model_len=None))
            if plan.fits:
                yield change.with_flags(max_model_len=_round_down(plan.context_tokens))

    def _with_other_cache_bytes(self) -> Iterator[_Change]:
        """Raises --kv-cache-memory-bytes to what the context needs, or lowers it to what fits."""
        given_bytes = self._inputs.engine.kv_cache_memory_bytes
        if not given_bytes or not self._plan.sizes:
            return
        cache_bytes = max(size.cache_bytes for size in self._plan.sizes.values())
        is_too_little = cache_bytes > given_bytes
        if not (is_too_little and self._inputs.engine.max_model_len):
            plan = self._plan_with(self._base.with_flags(kv_cache_memory_bytes=None))
            if not plan.fits:
                return
            cache_bytes = min(size.cache_bytes for size in plan.sizes.values())
            if is_too_little:
                # No length was asked for, so the context is the one that there is memory for.
                needy = self._plan_with(self._base.with_flags(max_model_len=plan.context_tokens))
                cache_bytes = max(size.cache_bytes for size in needy.sizes.values())
        rounded_up = cache_bytes + -cache_bytes % _BYTE_ROUNDING
        yield self._base.with_flags(kv_cache_memory_bytes=rounded_up)

    def _without_tiers(self) -> _Change:
        """This is only for trying out, since no flag takes a folder back."""
        return self._base.with_flags(kv_offloading_size=0, kv_disk_cache=None)

    def _with_smaller_tiers(self) -> Iterator[_Change]:
        """Lowers the tiers that take memory until they cost neither a worker nor context."""
        engine = self._inputs.engine
        given_gib = {}
        if engine.host_tier_bytes:
            given_gib["kv_offloading_size"] = engine.kv_offloading_size
        if self._inputs.tmpfs_bytes:
            given_gib["kv_disk_cache_size"] = engine.disk_tier_bytes / GIB
        if not given_gib:
            return
        untiered = self._plan_with(self._without_tiers())
        if not untiered.fits:
            return

        def capped(steps: int) -> _Change:
            cap_gib = steps / _TIER_STEPS_PER_GIB
            lowered = [flag for flag, size_gib in given_gib.items() if size_gib > cap_gib]
            return self._base.with_flags(**dict.fromkeys(lowered, cap_gib))

        def is_too_large(steps: int) -> bool:
            plan = self._plan_with(capped(steps))
            keeps_workers = plan.roles == untiered.roles
            keeps_context = plan.context_tokens >= untiered.context_tokens
            return plan.lacks_memory or not (keeps_workers and keeps_context)

        most_steps = math.ceil(max(given_gib.values()) * _TIER_STEPS_PER_GIB)
        steps = bisect_left(range(1, most_steps), True, key=is_too_large)
        if steps > _TIER_STEPS_PER_GIB:
            steps -= steps % _TIER_STEPS_PER_GIB  # Free memory varies, so this leaves a margin.
        if steps:
            yield capped(steps)
        if engine.host_tier_bytes:
            yield self._base.with_flags(kv_offloading_size=0)

    def _with_fewer_windows(self) -> Iterator[_Change]:
        """Halves --max-num-seqs again and again, if windowed pools are sized by it."""
        if not any(size.window_cache_tokens for size in self._plan.sizes.values()):
            return
        sequences = self._inputs.engine.max_num_seqs
        while sequences := sequences // 2:
            yield self._base.with_flags(max_num_seqs=sequences)

    def _simple_changes(self) -> Iterator[_Change]:
        """Yields the changes that need no search for a value."""
        inputs = self._inputs
        engine = inputs.engine
        base = self._base
        if (inputs.decode_workers or 1) > 1:
            yield base.with_flags(prefill_workers=0, decode_workers=1)
        elif not self._plan.colocated:
            yield base.with_flags(prefill_workers=0)
        if inputs.parallel.data_parallel_size > 1:
            yield base.with_flags(data_parallel_size=1)
        if inputs.hardware.gpus and inputs.gpu_fraction < _MAX_UTILIZATION:
            yield base.with_flags(gpu_memory_utilization=_MAX_UTILIZATION)
        if engine.step_tokens > _SMALL_STEP_TOKENS:
            yield base.with_flags(max_num_batched_tokens=_SMALL_STEP_TOKENS)
        if engine.storage_dtype == "float32":
            yield base.with_flags(dtype="bfloat16")
        if engine.kv_dtype != "fp8":
            yield base.with_flags(kv_cache_dtype="fp8")

    def _quantized(self, *, may_shorten: bool) -> Iterator[_Change]:
        # The reference back end dequantizes everything, so it would save nothing.
        if self._planner.model.scheme or self._inputs.backend == "reference":
            return
        eight_bit_method = "fp8" if self._inputs.hardware.gpus else "int8"
        for method in (eight_bit_method, "bitsandbytes"):
            change = self._base.with_flags(quantization=method)
            yield change
            if may_shorten:
                yield from self._shortened(change)

    def _offloaded(self) -> Iterator[_Change]:
        plan = self._plan
        excess_bytes = plan.device_bytes - plan.usable_bytes
        if not self._inputs.hardware.gpus or excess_bytes <= 0:
            return
        excess_gib_per_rank = excess_bytes / plan.workers_per_gpu / GIB
        least_gib = math.ceil(self._inputs.engine.cpu_offload_gb + excess_gib_per_rank)
        for offload_gib in range(least_gib, least_gib + _MAX_OFFLOAD_OVERHEAD_GIB):
            yield self._base.with_flags(cpu_offload_gb=offload_gib)


def _round_down(tokens: int) -> int:
    if tokens < _TOKEN_ROUNDING:
        return tokens
    return tokens - tokens % _TOKEN_ROUNDING

"""The smallest changes that make a plan fit. Each is planned before it is offered."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import ParallelOptions
from kvrelay.errors import StartError
from kvrelay.preflight.memory.hardware import Hardware, named_gpus
from kvrelay.preflight.memory.host import GIB, gib
from kvrelay.preflight.memory.plan import Plan, Planner, Setup

_MOST_SHOWN = 4
_MOST_RANKS = 64
_HIGHEST_UTILIZATION = 0.95
_MODEST_STEP_TOKENS = 2048
_MOST_OFFLOAD_COPIES_GIB = 8  # offloading itself takes room on the card
_COSTS = {
    "quantization": "It rounds the weights.",
    "kv_cache_dtype": "It rounds the cache.",
    "cpu_offload_gb": "Steps then wait for the bus.",
}


@dataclass(frozen=True)
class _Change:
    flags: dict[str, Any] = field(default_factory=dict)  # by field name
    hardware: Hardware | None = None

    def applied(self, setup: Setup) -> Setup:
        def among(kind: Any) -> dict[str, Any]:
            return {name: self.flags[name] for name in kind.field_names() & self.flags.keys()}

        device = "cuda" if self.hardware else setup.engine.device
        return replace(
            setup,
            engine=setup.engine.with_changes(device=device, **among(EngineOptions)),
            parallel=setup.parallel.with_changes(**among(ParallelOptions)),
            hardware=self.hardware or setup.hardware,
            **among(Setup),
        )

    def also(self, **flags: Any) -> "_Change":
        return _Change(self.flags | flags, self.hardware)


def refusal(planner: Planner, plan: Plan) -> StartError:
    """For a plan that does not fit."""
    fixes = [f"  {sentence}" for sentence in suggestions(planner, plan)]
    return StartError("\n".join([*plan.problems, *fixes]))


def suggestions(planner: Planner, plan: Plan) -> list[str]:
    if plan.fits:
        return []
    advisor = _Advisor(planner, plan)
    here = list(islice(advisor.on_this_hardware(), _MOST_SHOWN))
    elsewhere = list(islice(advisor.on_more_gpus(), 1))
    # More GPUs change nothing in the answers, so they come before what does.
    found = sorted([*here, *elsewhere], key=lambda change: bool(change.flags.keys() & _COSTS))
    return [advisor.sentence(change) for change in found]


def to_disaggregate(planner: Planner, plan: Plan) -> Plan | None:
    """A colocated plan with a prefill worker too, with such a GPU for every rank. On a CPU it
    may not fit, and then tells how much memory it would take.
    """
    if not (plan.colocated and plan.fits):
        return None
    hardware = plan.setup.hardware
    engine = plan.setup.engine.with_changes(max_model_len=plan.context_tokens)
    setup = replace(plan.setup, engine=engine, prefill_workers=1)
    if not hardware.gpus:
        return planner.plan(setup)
    hardware = replace(hardware, gpus=setup.gpus_to_disaggregate, host=None)
    apart = planner.plan(replace(setup, hardware=hardware))
    return apart if apart.fits else None


def disaggregation_needs(planner: Planner, plan: Plan) -> str:
    if (other := to_disaggregate(planner, plan)) is None:
        return ""
    host = f"{gib(other.host_bytes)} of host memory"
    if gpus := other.setup.hardware.gpus:
        offloads = other.sizes["decode"].offloaded_bytes
        host = f"{gpus} such GPU{'s' * (gpus > 1)}" + (f" and {host}" if offloads else "")
    return f"Disaggregation needs {host}."


class _Advisor:
    def __init__(self, planner: Planner, plan: Plan) -> None:
        self._planner, self._plan, self._setup = planner, plan, plan.setup
        # Nothing else helps while the context is longer than the model's.
        too_long = (plan.setup.engine.max_model_len or 0) > plan.max_model_len
        self._base = _Change({"max_model_len": plan.max_model_len} if too_long else {})

    def on_this_hardware(self) -> Iterator[_Change]:
        base, setup, engine = self._base, self._setup, self._setup.engine
        if base.flags and self._try(base).fits:
            yield base
            return
        singles = [
            *self._first(self._resized(base, self._sizes_here())),
            *self._first(self._shortened(base)),
        ]
        yield from singles
        flags: list[dict[str, Any]] = []
        if not self._plan.colocated or (setup.decode_workers or 1) > 1:
            fewer = {"decode_workers": 1} if (setup.decode_workers or 1) > 1 else {}
            flags.append({"prefill_workers": 0} | fewer)
        if setup.parallel.data_parallel_size > 1:
            flags.append({"data_parallel_size": 1})
        if setup.hardware.gpus and engine.gpu_memory_utilization < _HIGHEST_UTILIZATION:
            flags.append({"gpu_memory_utilization": _HIGHEST_UTILIZATION})
        if engine.step_tokens > _MODEST_STEP_TOKENS:
            flags.append({"max_num_batched_tokens": _MODEST_STEP_TOKENS})
        if engine.storage_dtype == "float32":
            flags.append({"dtype": "bfloat16"})
        if engine.kv_dtype != "fp8":
            flags.append({"kv_cache_dtype": "fp8"})
        for change in (base.also(**one) for one in flags):
            yield from self._first([change])
        yield from self._first(self._quantized(shorten=not singles))
        yield from self._first(self._offloaded())

    def on_more_gpus(self) -> Iterator[_Change]:
        hardware, engine = self._setup.hardware, self._setup.engine
        if self._try(self._base).fits or not (hardware.gpus or self._lacks_room_for_weights()):
            return
        if not hardware.gpus and (engine.device, engine.kernels) != ("auto", "auto"):
            return
        gpu = hardware if hardware.gpus else replace(named_gpus("H100"), gpus=0)
        first = min(map(self._setup.ranks, self._plan.roles)) if hardware.gpus else 1
        sizes = range(first if self._plan.sizes else 1, _MOST_RANKS + 1)
        for change in self._resized(self._base, sizes, gpu.gpu_bytes):
            setup = change.applied(self._setup)
            apart = sum(map(setup.ranks, self._plan.roles))
            for count in sorted({setup.least_gpus(self._plan.roles), apart}):
                if count > hardware.gpus:
                    yield from self._first([_Change(change.flags, gpu.with_gpus(count))])

    def sentence(self, change: _Change) -> str:
        plan = self._try(change)
        words = (f"--{name.replace('_', '-')} {value}" for name, value in change.flags.items())
        flags = " ".join(word.removesuffix(" True") for word in words)
        text = f"{flags or 'This command'} fits"
        if change.hardware:
            text += f" on {change.hardware.gpus} x {change.hardware.gpu_name}"
        if plan.context_tokens < plan.max_model_len:
            text += f", with a context of {plan.context_tokens:,} tokens"
        notes = [cost for name, cost in _COSTS.items() if name in change.flags]
        if plan.fell_back:
            text += ", colocated"
            notes += [disaggregation_needs(self._planner, plan)] if change.hardware else []
        return " ".join([f"{text}.", *filter(None, notes)])

    def _try(self, change: _Change) -> Plan:
        return self._planner.plan(change.applied(self._setup))

    def _first(self, changes: Iterable[_Change]) -> Iterator[_Change]:
        return islice((change for change in changes if self._try(change).fits), 1)

    def _lacks_room_for_weights(self) -> bool:
        size = self._plan.sizes.get("decode")
        return size is not None and size.weight_bytes * size.ranks > self._plan.usable_bytes

    def _sizes_here(self) -> list[int]:
        """The nearest first. On a CPU, more ranks bring no more memory."""
        asked = max(map(self._setup.ranks, self._plan.roles))
        most = min(self._setup.hardware.gpus, _MOST_RANKS) or asked
        return sorted(range(1, most + 1), key=lambda size: abs(math.log(size / asked)))

    def _resized(
        self, change: _Change, sizes: Iterable[int], gpu_bytes: int = 0
    ) -> Iterator[_Change]:
        setup, parallel, engine = self._setup, self._setup.parallel, self._setup.engine
        names = [f"{role}tensor_parallel_size" for role in ("", "prefill_", "decode_")]
        footprints = self._planner.footprints(engine.method)
        one = parallel.of_role("decode").with_changes(tensor_parallel_size=1)
        gpu_bytes = gpu_bytes or setup.hardware.gpu_bytes
        backend = "cuda" if gpu_bytes else setup.backend
        whole_bytes = footprints.of(one, backend, engine.storage_dtype).weight_bytes
        for size in sizes:
            room_bytes = gpu_bytes * engine.gpu_memory_utilization + engine.cpu_offload_gb * GIB
            if gpu_bytes and whole_bytes > size * room_bytes:
                continue  # spares sizing every rank
            if self._planner.model.config.num_attention_heads % size == 0:
                given = {name: getattr(parallel, name) for name in names}
                resized = change.also(
                    **{k: size for k, v in given.items() if v not in (None, size)}
                )
                yield resized
                if footprints.has_experts and size > 1 and not parallel.enable_expert_parallel:
                    yield resized.also(enable_expert_parallel=True)  # thin slices are padded

    def _shortened(self, change: _Change) -> Iterator[_Change]:
        engine = self._setup.engine
        if not (engine.kv_cache_tokens or engine.max_model_len):
            return
        free: dict[str, Any] = {"kv_cache_tokens": None}
        if not engine.kv_cache_tokens:
            free["max_model_len"] = None
        if (plan := self._try(change.also(**free))).fits:
            if engine.kv_cache_tokens:
                tokens = min(size.kv_cache_tokens for size in plan.sizes.values())
                yield change.also(kv_cache_tokens=_rounded(tokens))
            else:
                yield change.also(max_model_len=_rounded(plan.context_tokens))

    def _quantized(self, *, shorten: bool) -> Iterator[_Change]:
        if self._planner.model.scheme or self._setup.backend == "reference":
            return
        eight_bits = "fp8" if self._setup.hardware.gpus else "int8"
        for method in (eight_bits, "bitsandbytes"):
            yield (change := self._base.also(quantization=method))
            if shorten:
                yield from self._shortened(change)

    def _offloaded(self) -> Iterator[_Change]:
        plan = self._plan
        if self._setup.hardware.gpus and plan.device_bytes > plan.usable_bytes:
            more = (plan.device_bytes - plan.usable_bytes) / plan.sharing / GIB
            least = math.ceil(self._setup.engine.cpu_offload_gb + more)
            for size in range(least, least + _MOST_OFFLOAD_COPIES_GIB):
                yield self._base.also(cpu_offload_gb=size)


def _rounded(tokens: int) -> int:
    return tokens // 1024 * 1024 or tokens

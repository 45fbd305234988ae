"""Which workers `serve` starts on some hardware, whether they fit, and the sizes of their pools."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import ParallelOptions
from kvrelay.errors import StartError
from kvrelay.graph.cache_specs import PAGE_TOKENS
from kvrelay.kernels.choice import NATIVE, choose_kernels
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model
from kvrelay.preflight.memory.footprint import PROCESS_BYTES, Backend, Footprints
from kvrelay.preflight.memory.hardware import Hardware
from kvrelay.preflight.memory.host import gib
from kvrelay.preflight.memory.pools import Sizer, WorkerSize, pages_for

LEAST_CONTEXT_TOKENS = 2048  # unless less is asked for, a shorter context does not count as fitting
_FRONT_BYTES = 384 << 20  # the supervisor, Redis, a router and a gateway
_HOST_POOL_SHARE = 0.75  # of what is left, so that the host is not filled to the brim

Sizes = Mapping[str, WorkerSize]  # by role


@dataclass(frozen=True)
class Setup:
    """What the flags ask for. A count is None where none was given."""

    engine: EngineOptions
    parallel: ParallelOptions
    hardware: Hardware
    prefill_workers: int | None = None
    decode_workers: int | None = None
    with_front: bool = True
    may_shorten: bool = False  # a --max-model-len that was given

    @property
    def backend(self) -> Backend:
        if self.hardware.gpus:
            return "cuda"
        kernels = choose_kernels(self.engine.kernels, self.engine.device)
        return "native" if kernels in NATIVE else "reference"

    def ranks(self, role: str) -> int:
        return self.parallel.of_role(role).tensor_parallel_size

    def least_gpus(self, roles: tuple[str, ...]) -> int:
        """Workers may share cards. Ranks and data-parallel copies do not, and nor does Ray."""
        if self.parallel.distributed_executor_backend == "ray":
            return sum(map(self.ranks, roles))
        return max(map(self.ranks, roles)) * self.parallel.data_parallel_size

    @property
    def gpus_to_disaggregate(self) -> int:
        """With a GPU for every rank, and one prefill worker in each data-parallel copy."""
        ranks = self.ranks("prefill") + self.ranks("decode") * (self.decode_workers or 1)
        return ranks * self.parallel.data_parallel_size

    @property
    def lacks_gpus_for_prefill(self) -> bool:
        """Whether the prefill worker that starts by default would have to share a GPU."""
        if self.prefill_workers is not None or self.parallel.distributed_executor_backend == "ray":
            return False
        return 0 < self.hardware.gpus < self.gpus_to_disaggregate


@dataclass(frozen=True)
class Plan:
    setup: Setup
    roles: tuple[str, ...]  # of each worker, in the order in which they are given cards
    max_model_len: int
    problems: tuple[str, ...] = ()
    sizes: Sizes = field(default_factory=dict)  # if it does not fit, the least that would do
    sharing: int = 1  # how many workers have a rank on the fullest GPU
    device_bytes: int = 0  # taken on that GPU, or on the host by a CPU's workers
    usable_bytes: int = 0  # of the same
    host_bytes: int = 0
    fell_back: bool = False  # to colocated serving, for lack of GPUs or of memory

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def colocated(self) -> bool:
        return "prefill" not in self.roles

    @property
    def context_tokens(self) -> int:
        return self.sizes["decode"].context_tokens

    @property
    def is_cut_short(self) -> bool:
        """Whether memory, and no flag, limits the context."""
        return not self.setup.engine.kv_cache_tokens and self.context_tokens < self.max_model_len


class Planner:
    """`weights` are those that --quantization `method` gives."""

    def __init__(self, model: Model, weights: WeightLoader, method: str | None) -> None:
        self.model = model
        self._saved_dtype = weights.dtype
        self._footprints = {method: Footprints(model, weights)}

    def footprints(self, method: str | None) -> Footprints:
        if method not in self._footprints:
            weights = open_weights(self.model, method, dummy=True)
            self._footprints[method] = Footprints(self.model, weights)
        return self._footprints[method]

    def settle(self, setup: Setup) -> Plan:
        """What would start. On the CPU, the last resort is a shorter context than was asked for."""
        plan = self.plan(setup)
        if plan.fits or setup.hardware.gpus or not setup.engine.max_model_len:
            return plan
        return shorter if (shorter := self.plan(replace(setup, may_shorten=True))).fits else plan

    def plan(self, setup: Setup) -> Plan:
        setup = replace(setup, engine=setup.engine.for_checkpoint(self._saved_dtype))
        prefill, decode = setup.prefill_workers, setup.decode_workers
        if setup.lacks_gpus_for_prefill:
            return replace(self._place(setup, 0, decode or 1), fell_back=True)
        asked = self._place(setup, 1 if prefill is None else prefill, decode or 1)
        if (prefill, decode) != (None, None) or (asked.fits and not asked.is_cut_short):
            return asked
        alone = self._place(setup, 0, 1)
        # A context that is cut short either way is no reason to give up disaggregation.
        if asked.fits and (not alone.fits or alone.is_cut_short):
            return asked
        return replace(alone, fell_back=True)

    def _place(self, setup: Setup, prefill: int, decode: int) -> Plan:
        copies, engine = setup.parallel.data_parallel_size, setup.engine
        roles = ("prefill",) * prefill * copies + ("decode",) * decode * copies
        longest = self.model.config.max_positions
        plan = Plan(setup, roles, min(engine.max_model_len or longest, longest))
        problems = []
        if (engine.max_model_len or 0) > longest:
            problems.append(
                f"--max-model-len {engine.max_model_len} is more than the {longest} positions "
                "that the model's config.json allows."
            )
        footprints, sizers = self.footprints(engine.method), {}
        try:
            for role in dict.fromkeys(roles):
                ranks = setup.parallel.of_role(role)
                sizers[role] = Sizer(
                    footprints.of(ranks, setup.backend, engine.storage_dtype), engine
                )
        except StartError as error:
            return replace(plan, problems=(*problems, str(error)))
        if 0 < (gpus := setup.hardware.gpus) < (needed := setup.least_gpus(roles)):
            problems.append(f"The parallel sizes need {needed} GPUs, and there are only {gpus}.")
        return _Devices(plan, sizers).fill(problems)


class _Devices:
    """The ranks that each GPU holds, or that the host does, and the memory that they share."""

    def __init__(self, plan: Plan, sizers: Mapping[str, Sizer]) -> None:
        self._plan, self._sizers = plan, sizers
        setup, hardware = plan.setup, plan.setup.hardware
        self._ranks = [role for role in plan.roles for _ in range(setup.ranks(role))]
        self._front_bytes = _FRONT_BYTES * setup.with_front
        if hardware.gpus:
            gpus = min(len(self._ranks), max(hardware.gpus, setup.least_gpus(plan.roles)))
            mixes = {tuple(self._ranks[gpu::gpus]) for gpu in range(gpus)}
            self._tenants = [Counter(mix) for mix in sorted(mixes)]
            self._usable_bytes = int(hardware.gpu_bytes * setup.engine.gpu_memory_utilization)
            self._other_bytes, self._pool_share = 0, 1.0
        else:
            self._tenants = [Counter(self._ranks)]
            self._usable_bytes = hardware.host.usable_bytes if hardware.host else 0
            self._other_bytes, self._pool_share = self._front_bytes, _HOST_POOL_SHARE

    def fill(self, problems: list[str]) -> Plan:
        plan, engine, hardware = self._plan, self._plan.setup.engine, self._plan.setup.hardware
        is_promised = engine.max_model_len and not plan.setup.may_shorten
        least = plan.max_model_len if is_promised else LEAST_CONTEXT_TOKENS
        tokens = engine.kv_cache_tokens or min(least, plan.max_model_len)
        pages = dict.fromkeys(self._sizers, pages_for(tokens))
        enough = self._fits(pages, pool_share=1)
        if enough and not engine.kv_cache_tokens:
            # Alike at first, since the smallest pool bounds the context. Then each takes the rest.
            for roles in (tuple(pages), *((role,) for role in reversed(pages))):
                pages = self._grown(pages, roles)
        sizes = self._sizes(pages)
        fullest = max(self._tenants, key=lambda tenants: self._taken_bytes(tenants, sizes))
        host_bytes = device_bytes = self._taken_bytes(fullest, sizes)
        if not enough:
            problems.append(self._shortage(fullest, sizes))
        if hardware.gpus:
            offloaded_bytes = sum(sizes[role].offloaded_bytes for role in self._ranks)
            running_bytes = self._front_bytes + len(self._ranks) * PROCESS_BYTES["cuda"]
            host_bytes = offloaded_bytes + running_bytes
            if hardware.host and host_bytes > hardware.host.usable_bytes:
                problems.append(
                    f"Not enough host memory: {gib(host_bytes)} are needed, of which "
                    f"{gib(offloaded_bytes)} for offloaded weights, and {hardware.host}."
                )
        return replace(
            plan,
            problems=tuple(problems),
            sizes=sizes,
            sharing=fullest.total() if hardware.gpus else 1,
            device_bytes=device_bytes,
            usable_bytes=self._usable_bytes,
            host_bytes=host_bytes,
        )

    def _sizes(self, pages: Mapping[str, int]) -> Sizes:
        context = min(self._plan.max_model_len, min(pages.values()) * PAGE_TOKENS)
        return {role: sizer.size(pages[role], context) for role, sizer in self._sizers.items()}

    def _taken_bytes(self, tenants: Counter[str], sizes: Sizes) -> int:
        return self._other_bytes + _sum(tenants, sizes, lambda size: size.total_bytes)

    def _fits(self, pages: Mapping[str, int], pool_share: float) -> bool:
        sizes = self._sizes(pages)
        for tenants in self._tenants:
            cache_bytes = _sum(tenants, sizes, lambda size: size.cache_bytes)
            room_bytes = self._usable_bytes - self._taken_bytes(tenants, sizes) + cache_bytes
            if cache_bytes > room_bytes * pool_share:
                return False
        return True

    def _grown(self, pages: dict[str, int], roles: tuple[str, ...]) -> dict[str, int]:
        def is_too_many(count: int) -> bool:
            return not self._fits(pages | dict.fromkeys(roles, count), self._pool_share)

        most = min(self._sizers[role].most_pages(self._plan.max_model_len) for role in roles)
        more = bisect_left(range(pages[roles[0]] + 1, most + 1), True, key=is_too_many)
        return pages | dict.fromkeys(roles, pages[roles[0]] + more)

    def _shortage(self, tenants: Counter[str], sizes: Sizes) -> str:
        setup, count = self._plan.setup, len(self._plan.roles)
        taken_bytes = self._taken_bytes(tenants, sizes)
        weight_bytes = _sum(tenants, sizes, lambda size: size.weight_bytes)
        cache_bytes = _sum(tenants, sizes, lambda size: size.cache_bytes)
        if setup.hardware.gpus:
            kind, where, count = "GPU memory", " a GPU", tenants.total()
            share = f"{setup.engine.gpu_memory_utilization:g} of {gib(setup.hardware.gpu_bytes)}"
            usable = f"{gib(self._usable_bytes)} are usable ({share})"
        else:
            kind, where, usable = "memory", "", str(setup.hardware.host)
        whose = f"the weights of {count} workers" if count > 1 else "weights"
        return (
            f"Not enough {kind}: {whose} need {gib(weight_bytes)}{where}, and {usable}. "
            f"With {gib(cache_bytes)} of cache for {sizes['decode'].kv_cache_tokens:,} tokens and "
            f"{gib(taken_bytes - weight_bytes - cache_bytes)} to run, "
            f"that is {gib(taken_bytes - self._usable_bytes)} too much."
        )


def _sum(tenants: Counter[str], sizes: Sizes, part: Callable[[WorkerSize], int]) -> int:
    return sum(count * part(sizes[role]) for role, count in tenants.items())

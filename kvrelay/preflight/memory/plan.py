"""Which workers `serve` starts on some hardware, whether they fit, and the sizes of their pools."""

import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from kvrelay.config.engine import EngineOptions
from kvrelay.config.parallel import ParallelOptions
from kvrelay.errors import StartError
from kvrelay.kernels.choice import NATIVE, choose_kernels
from kvrelay.kernels.cuda.staging_sizes import STAGING_BUFFERS, STAGING_BYTES
from kvrelay.kernels.op_support import BackendName
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model
from kvrelay.preflight.memory.footprint import PROCESS_BYTES, Footprints
from kvrelay.preflight.memory.hardware import Hardware
from kvrelay.preflight.memory.host import gib
from kvrelay.preflight.memory.pools import WorkerSize, WorkerSizer, pages_for
from kvrelay.preflight.memory.tiers import TierSizer, WorkerTiers

# A shorter context does not count as fitting, unless a flag or the model asks for it.
MIN_CONTEXT_TOKENS = 2048
_OTHER_SERVICES_BYTES = 256 << 20  # for the supervisor, Redis and a router
_GATEWAY_BYTES = 128 << 20  # for each gateway process
# Pools on the CPU grow into only this fraction of the free memory, since a host has other uses.
_HOST_POOL_FRACTION = 0.75

SizesByRole = Mapping[str, WorkerSize]
_RanksByRole = Counter[str]  # how many ranks of each role one device holds


@dataclass(frozen=True)
class PlanInputs:
    """The planner's input: what the flags ask for, and the hardware to run it on."""

    engine: EngineOptions
    parallel: ParallelOptions
    hardware: Hardware
    # These count the workers of one data-parallel copy. None leaves the choice to the planner.
    prefill_workers: int | None = None
    decode_workers: int | None = None
    may_transfer_kv: bool = True  # --colocated turns this off.
    gateways: int = 1  # how many gateway processes `serve` starts
    with_other_services: bool = True  # Whether the router, gateways and Redis share the host.
    may_shorten_context: bool = False  # Whether a --max-model-len that was given may be lowered.

    @property
    def backend(self) -> BackendName:
        if self.hardware.gpus:
            return "cuda"
        kernels = choose_kernels(self.engine.kernels, self.engine.device)
        return "native" if kernels in NATIVE else "reference"

    @property
    def uses_ray(self) -> bool:
        return self.parallel.distributed_executor_backend == "ray"

    @property
    def gpu_fraction(self) -> float:
        """How much of a GPU may be used. As in vLLM, a cache size in bytes lifts the limit."""
        return 1.0 if self.engine.kv_cache_memory_bytes else self.engine.gpu_memory_utilization

    @property
    def gives_pool_size(self) -> bool:
        return bool(self.engine.kv_cache_tokens or self.engine.kv_cache_memory_bytes)

    @property
    def other_services_bytes(self) -> int:
        """The host memory of every process that is not a worker."""
        if not self.with_other_services:
            return 0
        return _OTHER_SERVICES_BYTES + self.gateways * _GATEWAY_BYTES

    @property
    def tmpfs_bytes(self) -> int:
        """The memory that the disk tier will take, if its folder is in memory."""
        disk = self.hardware.disk
        return disk.memory_to_fill(self.engine.disk_tier_bytes) if disk else 0

    def ranks(self, role: str) -> int:
        return self.parallel.of_role(role).tensor_parallel_size

    def min_gpus(self, roles: tuple[str, ...]) -> int:
        """Returns the fewest GPUs that workers with these roles can run on.

        Workers may share a GPU, except on Ray. A worker's ranks and data-parallel copies never do.
        """
        if self.uses_ray:
            return sum(map(self.ranks, roles))
        return max(map(self.ranks, roles)) * self.parallel.data_parallel_size

    @property
    def gpus_to_disaggregate(self) -> int:
        """A GPU for every rank, with one prefill worker in each data-parallel copy."""
        decode_ranks = self.ranks("decode") * (self.decode_workers or 1)
        return (self.ranks("prefill") + decode_ranks) * self.parallel.data_parallel_size

    @property
    def lacks_gpus_for_prefill(self) -> bool:
        """Whether the prefill worker that starts by default would have to share a GPU."""
        if self.prefill_workers is not None or self.uses_ray:
            return False
        return 0 < self.hardware.gpus < self.gpus_to_disaggregate


@dataclass(frozen=True)
class MemoryPlan:
    """The planner's result: the workers that would start, and the memory that they would take.

    A device is a GPU, or the host if the model runs on the CPU.
    """

    inputs: PlanInputs
    roles: tuple[str, ...]  # of each worker, in the order in which they are given GPUs
    max_model_len: int  # the context that is aimed for
    problems: tuple[str, ...] = ()
    # If the plan does not fit, these are the smallest sizes that would do. There are none if the
    # model cannot be sharded as asked.
    sizes: SizesByRole = field(default_factory=dict)
    workers_per_gpu: int = 1  # how many workers have a rank on the fullest GPU
    device_bytes: int = 0  # taken on the fullest device
    usable_bytes: int = 0  # on each device
    host_bytes: int = 0
    tiers: Mapping[str, WorkerTiers] = field(default_factory=dict)  # by role
    tier_bytes: int = 0  # the part of `host_bytes` that all workers' tiers take
    fell_back: bool = False  # to colocated serving, for lack of GPUs or of memory

    @property
    def fits(self) -> bool:
        return not self.problems

    @property
    def lacks_memory(self) -> bool:
        host = self.inputs.hardware.host
        overflows_host = host is not None and self.host_bytes > host.usable_bytes
        return overflows_host or self.device_bytes > self.usable_bytes

    @property
    def colocated(self) -> bool:
        return "prefill" not in self.roles

    @property
    def transfers_kv(self) -> bool:
        """Whether a worker has another to exchange KV with. Colocated workers fetch prefixes."""
        return self.inputs.may_transfer_kv and len(self.roles) > 1

    @property
    def context_tokens(self) -> int:
        return self.sizes["decode"].context_tokens

    @property
    def is_cut_short(self) -> bool:
        """Whether memory, and no flag, limits the context."""
        return not self.inputs.gives_pool_size and self.context_tokens < self.max_model_len


class Planner:
    """Makes plans for one model. `weights` are the ones that --quantization `method` gives."""

    def __init__(self, model: Model, weights: WeightLoader, method: str | None) -> None:
        self.model = model
        self._saved_dtype = weights.dtype
        self._footprints = {method: Footprints(model, weights)}

    def footprints(self, method: str | None) -> Footprints:
        """Returns the model's footprints under this value of --quantization."""
        if method not in self._footprints:
            weights = open_weights(self.model, method, dummy=True)
            self._footprints[method] = Footprints(self.model, weights)
        return self._footprints[method]

    def settle(self, inputs: PlanInputs) -> MemoryPlan:
        """Returns the plan that would start. On the CPU, its last resort is a shorter context."""
        plan = self.plan(inputs)
        can_shorten = not inputs.hardware.gpus and inputs.engine.max_model_len
        if plan.fits or not can_shorten:
            return plan
        shorter = self.plan(replace(inputs, may_shorten_context=True))
        return shorter if shorter.fits else plan

    def plan(self, inputs: PlanInputs) -> MemoryPlan:
        """Returns the plan for a setup. Unless flags count the workers, it may be colocated."""
        inputs = replace(inputs, engine=inputs.engine.for_checkpoint(self._saved_dtype))
        prefill_workers = 1 if inputs.prefill_workers is None else inputs.prefill_workers
        decode_workers = inputs.decode_workers or 1
        if inputs.lacks_gpus_for_prefill:
            colocated = self._place(inputs, prefill_workers=0, decode_workers=decode_workers)
            return replace(colocated, fell_back=True)

        preferred = self._place(inputs, prefill_workers, decode_workers)
        counts_are_given = inputs.prefill_workers is not None or inputs.decode_workers is not None
        if counts_are_given or _fits_whole_context(preferred):
            return preferred
        colocated = self._place(inputs, prefill_workers=0, decode_workers=1)
        # A context that is cut short either way is no reason to give up disaggregation.
        if preferred.fits and not _fits_whole_context(colocated):
            return preferred
        return replace(colocated, fell_back=True)

    def _place(self, inputs: PlanInputs, prefill_workers: int, decode_workers: int) -> MemoryPlan:
        """Returns the plan for exactly this many workers in each data-parallel copy."""
        copies = inputs.parallel.data_parallel_size
        roles = ("prefill",) * prefill_workers * copies + ("decode",) * decode_workers * copies
        max_positions = self.model.config.max_positions
        asked_len = inputs.engine.max_model_len or max_positions
        plan = MemoryPlan(inputs, roles, max_model_len=min(asked_len, max_positions))
        if asked_len > max_positions:
            plan = _with_problem(
                plan,
                f"--max-model-len {asked_len} is more than the {max_positions} positions "
                "that the model's config.json allows.",
            )

        footprints = self.footprints(inputs.engine.method)
        sizers = {}
        tier_sizers = {}
        for role in dict.fromkeys(roles):
            rank_options = inputs.parallel.of_role(role)
            try:
                footprint = footprints.of(rank_options, inputs.backend, inputs.engine.storage_dtype)
            except StartError as error:
                return _with_problem(plan, str(error))
            sizers[role] = WorkerSizer(footprint, inputs.engine)
            tier_sizers[role] = TierSizer(footprint, inputs.engine)

        gpus = inputs.hardware.gpus
        needed_gpus = inputs.min_gpus(roles)
        if 0 < gpus < needed_gpus:
            plan = _with_problem(
                plan, f"The parallel sizes need {needed_gpus} GPUs, and there are only {gpus}."
            )
        tier_bytes = sum(tier_sizers[role].memory_bytes for role in roles) + inputs.tmpfs_bytes
        plan = _divide_memory(replace(plan, tier_bytes=tier_bytes), sizers)
        return _with_tiers(plan, tier_sizers)


def _with_tiers(plan: MemoryPlan, sizers: Mapping[str, TierSizer]) -> MemoryPlan:
    """Returns the plan with its tiers, and with a problem for each that cannot work."""
    problems = [problem for sizer in sizers.values() for problem in sizer.problems()]
    engine = plan.inputs.engine
    disk = plan.inputs.hardware.disk
    # A worker that `serve` restarts must come back, whatever has become of the folder.
    is_first_start = engine.fitted_context is None
    if disk and disk.file_in_the_way and is_first_start:
        problems.append(f"--kv-disk-cache needs a folder, and {disk.file_in_the_way} is a file.")
    return replace(
        plan,
        tiers={role: sizer.size(plan.context_tokens) for role, sizer in sizers.items()},
        problems=(*plan.problems, *dict.fromkeys(problems)),
    )


def _divide_memory(plan: MemoryPlan, sizers: Mapping[str, WorkerSizer]) -> MemoryPlan:
    """Returns the plan with its sizes, having chosen how large the windowed pools are.

    Mostly they are as small as the sizer makes them, and the main pools get the rest. That gains
    nothing if a flag gives the main pools' tokens, and little if a window is long. The windowed
    pools are then as large as the main ones, or as nearly so as the memory allows.
    """

    def with_window_floor(pages: int) -> MemoryPlan:
        raised = {role: sizer.with_window_floor(pages) for role, sizer in sizers.items()}
        return _Devices(plan, raised).fill()

    engine = plan.inputs.engine
    if engine.fitted_window_tokens:
        return with_window_floor(pages_for(engine.fitted_window_tokens))
    smallest = with_window_floor(0)
    prefers_equal_pools = engine.kv_cache_tokens or sizers["decode"].has_long_window
    if not (smallest.fits and prefers_equal_pools):
        return smallest
    equal = with_window_floor(sys.maxsize)
    if equal.fits:
        return equal
    if not plan.inputs.hardware.gpus:
        return smallest  # A host has other uses for its memory, so it is not filled to the brim.
    main_pages = max(pages_for(size.kv_cache_tokens) for size in smallest.sizes.values())
    floors = range(1, main_pages + 1)
    largest_floor = bisect_left(floors, True, key=lambda floor: not with_window_floor(floor).fits)
    return with_window_floor(largest_floor)


class _Devices:
    """Spreads a plan's ranks over the devices, and gives their pools the memory that is left."""

    def __init__(self, plan: MemoryPlan, sizers: Mapping[str, WorkerSizer]) -> None:
        inputs = plan.inputs
        hardware = inputs.hardware
        self._plan = plan
        self._inputs = inputs
        self._sizers = sizers
        self._rank_roles = [role for role in plan.roles for _ in range(inputs.ranks(role))]
        if hardware.gpus:
            self._devices = self._distinct_gpus()
            self._usable_bytes = int(hardware.gpu_bytes * inputs.gpu_fraction)
            self._reserved_bytes = 0
            self._pool_fraction = 1.0
        else:
            self._devices = [Counter(self._rank_roles)]
            self._usable_bytes = hardware.host.usable_bytes if hardware.host else 0
            self._reserved_bytes = inputs.other_services_bytes + plan.tier_bytes
            self._pool_fraction = _HOST_POOL_FRACTION

    def fill(self) -> MemoryPlan:
        """Returns the plan with its sizes, and with a problem for each memory that is too small."""
        pages = {role: self._least_pages(sizer) for role, sizer in self._sizers.items()}
        minimum_fits = self._fits(pages, pool_fraction=1)
        if minimum_fits and not self._inputs.gives_pool_size:
            pages = self._grow_all(pages)
        sizes = self._sizes(pages)
        fullest = max(self._devices, key=lambda ranks: self._taken_bytes(ranks, sizes))
        device_bytes = self._taken_bytes(fullest, sizes)
        plan = replace(
            self._plan, sizes=sizes, device_bytes=device_bytes, usable_bytes=self._usable_bytes
        )
        if problem := self._describe_too_few_cache_bytes(sizes):
            plan = _with_problem(plan, problem)
        if not minimum_fits:
            plan = _with_problem(plan, self._describe_shortage(fullest, sizes))
        if not self._inputs.hardware.gpus:
            return replace(plan, host_bytes=device_bytes)
        return self._with_host_of_gpus(replace(plan, workers_per_gpu=fullest.total()))

    def _distinct_gpus(self) -> list[_RanksByRole]:
        """Deals the ranks to the GPUs in turn. GPUs that get the same ranks are listed once."""
        # Too few GPUs are a problem of their own, so the sizes are given for enough of them.
        available = max(self._inputs.hardware.gpus, self._inputs.min_gpus(self._plan.roles))
        used = min(len(self._rank_roles), available)
        distinct = {tuple(self._rank_roles[gpu::used]) for gpu in range(used)}
        return [Counter(roles) for roles in sorted(distinct)]

    def _least_pages(self, sizer: WorkerSizer) -> int:
        """Returns the size of the main pools that a flag gives, or the smallest that would do."""
        engine = self._inputs.engine
        max_model_len = self._plan.max_model_len
        if engine.kv_cache_tokens:
            return pages_for(engine.kv_cache_tokens)
        must_fit_context = engine.max_model_len and not self._inputs.may_shorten_context
        if engine.kv_cache_memory_bytes:
            needed_pages = sizer.request_pages(max_model_len) if must_fit_context else 1
            given_pages = sizer.pages_within(engine.kv_cache_memory_bytes, max_model_len)
            return max(needed_pages, given_pages)
        if must_fit_context:
            return sizer.request_pages(max_model_len)
        return sizer.request_pages(min(MIN_CONTEXT_TOKENS, max_model_len))

    def _grow_all(self, pages: dict[str, int]) -> dict[str, int]:
        # All pools grow together at first, since the smallest one bounds the context. Then each
        # takes what is left on its own devices, beginning with decode.
        roles = tuple(pages)
        pages = self._grow(pages, roles)
        for role in reversed(roles):
            pages = self._grow(pages, (role,))
        return pages

    def _grow(self, pages: dict[str, int], roles: tuple[str, ...]) -> dict[str, int]:
        """Gives these roles, whose pools are equally large, as many pages as fit and are useful."""

        def with_count(count: int) -> dict[str, int]:
            return pages | dict.fromkeys(roles, count)

        def is_too_many(count: int) -> bool:
            return not self._fits(with_count(count), self._pool_fraction)

        current = pages[roles[0]]
        limit = min(self._sizers[role].max_pages(self._plan.max_model_len) for role in roles)
        added = bisect_left(range(current + 1, limit + 1), True, key=is_too_many)
        return with_count(current + added)

    def _sizes(self, pages: Mapping[str, int]) -> SizesByRole:
        context_tokens = min(
            sizer.longest_context(pages[role], self._plan.max_model_len)
            for role, sizer in self._sizers.items()
        )
        return {
            role: sizer.size(pages[role], context_tokens) for role, sizer in self._sizers.items()
        }

    def _taken_bytes(self, ranks: _RanksByRole, sizes: SizesByRole) -> int:
        return self._reserved_bytes + _sum_over(ranks, sizes, lambda size: size.total_bytes)

    def _fits(self, pages: Mapping[str, int], pool_fraction: float) -> bool:
        """Says whether on every device the pools take at most that fraction of what is left."""
        sizes = self._sizes(pages)
        for ranks in self._devices:
            cache_bytes = _sum_over(ranks, sizes, lambda size: size.cache_bytes)
            other_bytes = self._taken_bytes(ranks, sizes) - cache_bytes
            if cache_bytes > (self._usable_bytes - other_bytes) * pool_fraction:
                return False
        return True

    def _with_host_of_gpus(self, plan: MemoryPlan) -> MemoryPlan:
        """Adds the host memory of workers on GPUs: processes, staging, weights and tiers."""
        offloaded_bytes = sum(plan.sizes[role].offloaded_bytes for role in self._rank_roles)
        staging_bytes = STAGING_BUFFERS * STAGING_BYTES if plan.transfers_kv else 0
        worker_bytes = len(self._rank_roles) * (PROCESS_BYTES["cuda"] + staging_bytes)
        process_bytes = worker_bytes + self._inputs.other_services_bytes
        plan = replace(plan, host_bytes=offloaded_bytes + process_bytes + plan.tier_bytes)
        host = self._inputs.hardware.host
        if host and plan.host_bytes > host.usable_bytes:
            uses = []
            if offloaded_bytes or not plan.tier_bytes:
                uses.append(f"{gib(offloaded_bytes)} for offloaded weights")
            if plan.tier_bytes:
                uses.append(_describe_tiers(plan))
            return _with_problem(
                plan,
                f"Not enough host memory: {gib(plan.host_bytes)} are needed, of which "
                f"{' and '.join(uses)}, and {host}.",
            )
        return plan

    def _describe_too_few_cache_bytes(self, sizes: SizesByRole) -> str:
        """Returns a problem if the smallest pools exceed --kv-cache-memory-bytes, or nothing."""
        given_bytes = self._inputs.engine.kv_cache_memory_bytes
        largest = max(sizes.values(), key=lambda size: size.cache_bytes)
        if not given_bytes or largest.cache_bytes <= given_bytes:
            return ""
        return (
            f"--kv-cache-memory-bytes {given_bytes} is too little: a request of "
            f"{largest.context_tokens:,} tokens needs {largest.cache_bytes} bytes of cache "
            f"({gib(largest.cache_bytes)}) on each rank."
        )

    def _describe_shortage(self, ranks: _RanksByRole, sizes: SizesByRole) -> str:
        hardware = self._inputs.hardware
        taken_bytes = self._taken_bytes(ranks, sizes)
        weight_bytes = _sum_over(ranks, sizes, lambda size: size.weight_bytes)
        cache_bytes = _sum_over(ranks, sizes, lambda size: size.cache_bytes)
        if hardware.gpus:
            memory = "GPU memory"
            workers = ranks.total()
            needed = f"{gib(weight_bytes)} a GPU"
            fraction = f"{self._inputs.gpu_fraction:g} of {gib(hardware.gpu_bytes)}"
            usable = f"{gib(self._usable_bytes)} are usable ({fraction})"
        else:
            memory = "memory"
            workers = len(self._plan.roles)
            needed = gib(weight_bytes)
            usable = str(hardware.host)
        weights = f"the weights of {workers} workers" if workers > 1 else "weights"
        caches = f"{gib(cache_bytes)} of cache for {sizes['decode'].kv_cache_tokens:,} tokens"
        if self._plan.tier_bytes and not hardware.gpus:
            caches += f", {_describe_tiers(self._plan)}"
            cache_bytes += self._plan.tier_bytes
        return (
            f"Not enough {memory}: {weights} need {needed}, and {usable}. "
            f"With {caches} and {gib(taken_bytes - weight_bytes - cache_bytes)} to run, "
            f"that is {gib(taken_bytes - self._usable_bytes)} too much."
        )


def _describe_tiers(plan: MemoryPlan) -> str:
    workers = len(plan.roles)
    text = f"{gib(plan.tier_bytes)} for KV tiers"
    if workers > 1:
        text += f" of {workers} workers"
    if tmpfs_bytes := plan.inputs.tmpfs_bytes:
        text += f" ({gib(tmpfs_bytes)} because --kv-disk-cache is on a tmpfs, which is memory)"
    return text


def _fits_whole_context(plan: MemoryPlan) -> bool:
    return plan.fits and not plan.is_cut_short


def _with_problem(plan: MemoryPlan, problem: str) -> MemoryPlan:
    return replace(plan, problems=(*plan.problems, problem))


def _sum_over(
    ranks: _RanksByRole, sizes: SizesByRole, bytes_of: Callable[[WorkerSize], int]
) -> int:
    return sum(count * bytes_of(sizes[role]) for role, count in ranks.items())

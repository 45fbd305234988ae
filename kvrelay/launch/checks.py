"""What `kvrelay serve` makes sure of before it starts anything. `plan` shares the checks."""

import asyncio
from contextlib import aclosing
from dataclasses import dataclass, replace
from pathlib import Path

from kvrelay.config.api import TextOptions
from kvrelay.config.commands import ServeConfig
from kvrelay.config.engine import EngineOptions
from kvrelay.directory import schema
from kvrelay.directory.records import RecordStore
from kvrelay.errors import StartError
from kvrelay.kernels import choice
from kvrelay.launch.display import Display
from kvrelay.launch.host import find_redis_server
from kvrelay.launch.planning import context_limit, notes, read_plan_inputs
from kvrelay.models.files import (
    REVISION_OF_A_FOLDER,
    commit_of,
    fetch_settings,
    fetch_weights,
    needs_download,
)
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.loader.source import WeightLoader
from kvrelay.models.registry import Model, describe_model
from kvrelay.preflight.environment.imports import (
    NIXL,
    NIXL_AGENT,
    TORCH,
    TRITON,
    ImportProbes,
    Library,
)
from kvrelay.preflight.memory.advice import refusal
from kvrelay.preflight.memory.hardware import Hardware
from kvrelay.preflight.memory.host import gib
from kvrelay.preflight.memory.plan import MemoryPlan, PlanInputs, Planner
from kvrelay.services.runtime.network import bind
from kvrelay.services.worker.text_files import describe_text, named
from kvrelay.services.worker.tokenizer_source import (
    TokenizerSource,
    find_tokenizer,
    tokenizer_takes_revision,
)
from kvrelay.text.parser_names import unknown_parser_causes


@dataclass(frozen=True)
class CheckedModel:
    """A model that has passed the checks, with everything that they settled about serving it."""

    name: str
    folder: Path
    commit: str | None  # Only a model from the hub has one.
    tokenizer: TokenizerSource
    text: TextOptions
    has_chat_template: bool
    plan: MemoryPlan
    kernels: str
    transfers_kv: bool  # False for a lone worker, with --colocated, and where NIXL is missing.
    slow_imports: ImportProbes  # This probe goes on while the workers start.

    def options_for(self, role: str) -> EngineOptions:
        """Returns the engine options of a worker.

        Its pools are settled here, since a worker does not know who shares its memory. It gets the
        commit that was checked, since a branch may move before the worker starts.
        """
        size = self.plan.sizes[role]
        engine = self.plan.inputs.engine
        if engine.kv_cache_memory_bytes:
            # --gpu-memory-utilization does not bound that size, so it must not bound the tokens.
            engine = engine.with_changes(kv_cache_memory_bytes=None, gpu_memory_utilization=1.0)
        return engine.with_changes(
            kv_cache_tokens=size.kv_cache_tokens,
            fitted_context=size.context_tokens,
            fitted_window_tokens=size.window_cache_tokens or size.kv_cache_tokens,
            revision=self.commit,
        )

    @property
    def facts(self) -> dict[str, str]:
        """Lines for the summary, by label."""
        size = self.plan.sizes["decode"]
        pool = f"{size.kv_cache_tokens:,} tokens a worker ({gib(size.cache_bytes * size.ranks)})"
        context = f"context {size.context_tokens:,}"
        if size.context_tokens < self.plan.max_model_len:
            context += f", limited by {context_limit(self.plan)}"

        facts = {"Commit": self.commit} if self.commit else {}
        if self.tokenizer.folder != self.folder:
            at_commit = f" at {self.tokenizer.commit}" if self.tokenizer.commit else ""
            facts["Tokenizer"] = self.tokenizer.name + at_commit
        facts["Kernels"] = f"{self.kernels}, {self.plan.inputs.engine.storage_dtype}"
        facts["KV cache"] = f"{pool}; {context}"
        engine = self.plan.inputs.engine
        tiers = self.plan.tiers["decode"]
        if engine.host_tier_bytes:
            facts["Host KV"] = (
                f"about {tiers.host_tokens:,} tokens a worker ({gib(engine.host_tier_bytes)})"
            )
        if engine.disk_tier_bytes:
            facts["Disk KV"] = (
                f"about {tiers.disk_tokens:,} tokens ({gib(engine.disk_tier_bytes)}) "
                f"in {engine.kv_disk_cache}"
            )
        return facts


def check(config: ServeConfig, display: Display, hardware: Hardware | None = None) -> CheckedModel:
    """Runs the checks: the quickest first, and as many as can be before the weights are fetched.

    `hardware` is given if the workers run elsewhere, in which case this host need have no GPU.
    """
    check_ports_differ(config)
    bind(config.host, config.port, "--port").close()
    bind(config.host, config.grpc_port, "--grpc-port").close()
    if hardware and hardware.gpus:
        kernels = choice.TRITON
    else:
        kernels = choice.choose_kernels(config.kernels, config.device)
    inputs = read_plan_inputs(config, hardware)
    engine = inputs.engine
    check_redis(config)

    display.say(f"Checking {config.model}")
    text = named(config.extract(TextOptions), config.model)
    model = _open_model_with_parsers(config.model, engine, text)
    inputs = for_family(inputs, model)
    must_download = not engine.dummy and needs_download(config.model, model.folder)
    # A model that cannot fit is not worth fetching, so its config alone is asked first.
    plan, remarks = _plan_memory(model, inputs, display, from_config=engine.dummy or must_download)

    kernel_libraries = [] if hardware else _kernel_libraries(kernels)
    transfer_libraries = [] if plan.colocated else [NIXL]
    slow_imports = ImportProbes([*kernel_libraries, *transfer_libraries], config.import_timeout)

    tokenizer = find_tokenizer(config.model, model.folder, engine)
    tokenizer_json = tokenizer.read(trust_remote_code=engine.trust_remote_code)
    info, text_files = describe_text(model, tokenizer_json, text, tokenizer_folder=tokenizer.folder)

    # Only torch and Triton are too slow to wait for, unless a long download would follow.
    if must_download or not kernel_libraries:
        slow_imports.require()
    if must_download:
        fetch_weights(config.model, model.folder)
        plan, remarks = _plan_memory(model, inputs, display, from_config=False)
    for line in [*revision_notes(config.model, model, engine), *tokenizer.notes(engine), *remarks]:
        display.say(line)
    transfers_kv = _transfers_kv(plan, config, display)
    return CheckedModel(
        name=info.name,
        folder=model.folder,
        commit=commit_of(config.model, model.folder),
        tokenizer=tokenizer,
        text=text,
        has_chat_template=bool(text_files.chat_template),
        plan=plan,
        kernels=kernels,
        transfers_kv=transfers_kv,
        slow_imports=slow_imports,
    )


def check_ports_differ(config: ServeConfig) -> None:
    if config.port and config.port == config.grpc_port:
        raise StartError(f"--port and --grpc-port are both {config.port}. They must differ.")


def check_redis(config: ServeConfig) -> None:
    async def connect_and_close(url: str) -> None:
        async with aclosing(await schema.connect(url)) as client:
            if ttl_s := config.response_store_ttl:
                await RecordStore(client, ttl_s, config.response_store_mib).check()

    if config.redis_url:
        asyncio.run(connect_and_close(config.redis_url))
    elif config.response_store_ttl and not find_redis_server():
        raise StartError(
            "--response-store-ttl keeps responses in Redis, and no redis-server or valkey-server "
            "was found. Install one, or give --redis-url."
        )


def open_model(source: str, engine: EngineOptions) -> Model:
    """Fetches everything but the weights, and returns the model that the config describes."""
    folder = fetch_settings(source, engine.download_dir, engine.revision)
    return describe_model(folder, engine.config_overrides, engine.max_model_len)


def _open_model_with_parsers(source: str, engine: EngineOptions, text: TextOptions) -> Model:
    """Names an unknown family and its unknown parsers together, since they tend to come so."""
    causes = unknown_parser_causes(text)
    try:
        model = open_model(source, engine)
    except StartError as error:
        if not causes:
            raise
        raise StartError("\n".join([str(error), *causes])) from None
    if causes:
        raise StartError("\n".join(causes))
    return model


def for_family(inputs: PlanInputs, model: Model) -> PlanInputs:
    """Keeps a family from running in a type that it cannot use."""
    if model.family.overflows_float16:
        return replace(inputs, engine=inputs.engine.without_float16())
    return inputs


def revision_notes(source: str, model: Model, engine: EngineOptions) -> list[str]:
    """Returns a note if --revision was given for a local folder, where it has no effect."""
    is_folder = commit_of(source, model.folder) is None
    if engine.revision and is_folder and not tokenizer_takes_revision(engine):
        return [REVISION_OF_A_FOLDER]
    return []


def check_number_formats(engine: EngineOptions, weights: WeightLoader) -> None:
    """Finds now what would stop a worker as it opens its back end."""
    engine = engine.for_checkpoint(weights.dtype)
    engine.check_kv_cache_dtype()
    if engine.kernels == choice.INTERPRETER:
        choice.check_interpreter_dtype(engine.storage_dtype)
    if engine.kv_dtype == "fp8":
        weights.all_kv_scales()  # Reading them checks them.


def _transfers_kv(plan: MemoryPlan, config: ServeConfig, display: Display) -> bool:
    """Colocated workers fetch KV from each other where NIXL works, and do without it elsewhere."""
    if not plan.colocated:
        return True
    if not plan.transfers_kv:
        return False
    if ImportProbes([NIXL_AGENT], config.import_timeout).outcome(NIXL_AGENT).failure:
        display.say(
            "NIXL does not work here, so the workers will not fetch KV from each other. "
            "`kvrelay doctor` says why."
        )
        return False
    return True


def _kernel_libraries(kernels: str) -> list[Library]:
    if kernels in choice.NATIVE:
        return []
    return [TORCH] if kernels == choice.REFERENCE else [TORCH, TRITON]


def _plan_memory(
    model: Model, inputs: PlanInputs, display: Display, *, from_config: bool
) -> tuple[MemoryPlan, list[str]]:
    """Returns a plan that fits, and remarks for the user. Raises StartError if there is none."""
    method = inputs.engine.method
    checkpoint_error = None
    try:
        weights = open_weights(model, method, dummy=from_config)
    except StartError as error:
        # A checkpoint that would not fit is not worth repairing, so that is said first.
        checkpoint_error = error
        weights = open_weights(model, method, dummy=True)
    planner = Planner(model, weights, method)
    plan = planner.settle(inputs)
    if not plan.fits:
        for line in notes(planner, plan):
            display.say(line)
        raise refusal(planner, plan)
    if checkpoint_error:
        raise checkpoint_error
    check_number_formats(inputs.engine, weights)
    return plan, [*weights.remarks, *notes(planner, plan)]

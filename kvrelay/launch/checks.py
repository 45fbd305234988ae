"""What `kvrelay serve` makes sure of before it starts anything. `plan` shares the checks."""

import argparse
import asyncio
from dataclasses import dataclass, replace
from pathlib import Path

from kvrelay.config.api import TextOptions
from kvrelay.config.engine import EngineOptions
from kvrelay.config.options import read
from kvrelay.directory import schema
from kvrelay.errors import StartError
from kvrelay.kernels.choice import (
    INTERPRETER,
    NATIVE,
    REFERENCE,
    check_interpreter_dtype,
    choose_kernels,
)
from kvrelay.launch.display import Display
from kvrelay.launch.resolved_config import notes, read_setup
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
from kvrelay.preflight.environment.imports import NIXL, TORCH, TRITON, Imports
from kvrelay.preflight.memory.advice import refusal
from kvrelay.preflight.memory.hardware import Hardware
from kvrelay.preflight.memory.host import gib
from kvrelay.preflight.memory.plan import Plan, Planner, Setup
from kvrelay.services.runtime.network import bind
from kvrelay.services.worker.text_files import describe_text, named
from kvrelay.text.tokenizer_files import read_tokenizer


@dataclass(frozen=True)
class Checked:
    folder: Path
    text: TextOptions
    plan: Plan
    kernels: str
    has_chat_template: bool
    name: str
    imports: Imports  # the slow ones, which are tried while the workers start
    commit: str | None  # of a model from the hub

    def options_for(self, role: str) -> EngineOptions:
        """With its pools settled, since a worker does not know who shares its memory, and with
        the commit that was checked, since a branch may move before the worker starts.
        """
        size = self.plan.sizes[role]
        return replace(
            self.plan.setup.engine,
            kv_cache_tokens=size.kv_cache_tokens,
            max_model_len=size.context_tokens,
            revision=self.commit,
        )

    @property
    def facts(self) -> dict[str, str]:
        """Lines for the summary."""
        plan, size = self.plan, self.plan.sizes["decode"]
        cause = "memory" if plan.is_cut_short else "--kv-cache-tokens"
        limited = f", limited by {cause}" if size.context_tokens < plan.max_model_len else ""
        return {
            **({"Commit": self.commit} if self.commit else {}),
            "Kernels": f"{self.kernels}, {plan.setup.engine.storage_dtype}",
            "KV cache": f"{size.kv_cache_tokens:,} tokens a worker "
            f"({gib(size.cache_bytes * size.ranks)}); context {size.context_tokens:,}{limited}",
        }


def check(args: argparse.Namespace, display: Display, hardware: Hardware | None = None) -> Checked:
    """The quickest checks come first, and all that can come before the weights are fetched."""
    check_ports_differ(args)
    bind(args.host, args.port, "--port").close()
    bind(args.host, args.grpc_port, "--grpc-port").close()
    # With `hardware`, the workers are elsewhere, and this host need have no GPU.
    remote_gpus = bool(hardware and hardware.gpus)
    kernels = "triton" if remote_gpus else choose_kernels(args.kernels, args.device)
    setup = read_setup(args, hardware)
    engine = setup.engine
    check_redis(args)

    display.say(f"Checking {args.model}")
    model = open_model(args.model, engine)
    downloads = not engine.dummy and needs_download(args.model, model.folder)
    # A model that cannot fit is not worth fetching or repairing, so the config is asked first.
    plan, remarks = _plan(model, setup, display, from_config=engine.dummy or downloads)
    needed = [TORCH] * (kernels not in NATIVE) + [TRITON] * (kernels not in (*NATIVE, REFERENCE))
    needed = [] if hardware else needed
    imports = Imports([*needed, *[NIXL] * (not plan.colocated)], args.import_timeout)
    text = named(read(args, TextOptions), args.model)
    tokenizer = read_tokenizer(model.folder, args.model if engine.trust_remote_code else None)
    info, files = describe_text(model, tokenizer, text)
    if downloads or not needed:
        imports.require()
    if downloads:
        fetch_weights(args.model, model.folder)
        plan, remarks = _plan(model, setup, display, from_config=False)
    for line in [*revision_notes(args.model, model, engine), *remarks]:
        display.say(line)
    has_template = bool(files.chat_template)
    commit = commit_of(args.model, model.folder)
    return Checked(model.folder, text, plan, kernels, has_template, info.name, imports, commit)


def check_ports_differ(args: argparse.Namespace) -> None:
    if args.port and args.port == args.grpc_port:
        raise StartError(f"--port and --grpc-port are both {args.port}. They must differ.")


def check_redis(args: argparse.Namespace) -> None:
    if args.redis_url:
        asyncio.run(_probe_redis(args.redis_url))


def open_model(source: str, engine: EngineOptions) -> Model:
    """Fetches everything but the weights."""
    folder = fetch_settings(source, engine.download_dir, engine.revision)
    return describe_model(folder, engine.config_overrides)


def revision_notes(source: str, model: Model, engine: EngineOptions) -> list[str]:
    is_idle = engine.revision and commit_of(source, model.folder) is None
    return [REVISION_OF_A_FOLDER] if is_idle else []


def check_number_formats(engine: EngineOptions, weights: WeightLoader) -> None:
    """Finds now what would stop a worker as it opens its back end."""
    engine = engine.for_checkpoint(weights.dtype)
    if engine.kernels == INTERPRETER:
        check_interpreter_dtype(engine.storage_dtype)
    if engine.kv_dtype == "fp8":
        weights.all_kv_scales()


def _plan(
    model: Model, setup: Setup, display: Display, *, from_config: bool
) -> tuple[Plan, list[str]]:
    method, fault = setup.engine.method, None
    try:
        weights = open_weights(model, method, dummy=from_config)
    except StartError as error:
        weights, fault = open_weights(model, method, dummy=True), error
    planner = Planner(model, weights, method)
    plan = planner.settle(setup)
    if not plan.fits:
        for line in notes(planner, plan):
            display.say(line)
        raise refusal(planner, plan)
    if fault:
        raise fault
    check_number_formats(setup.engine, weights)
    return plan, [*weights.remarks, *notes(planner, plan)]


async def _probe_redis(url: str) -> None:
    await (await schema.connect(url)).aclose()

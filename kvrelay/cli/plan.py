"""`kvrelay plan`: will it fit, and if not, what would?"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

from kvrelay.config.api import TextOptions
from kvrelay.config.commands import PlanConfig
from kvrelay.config.parallel import RankOptions
from kvrelay.errors import CheckpointError, StartError
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup, StateGroup, page_bytes
from kvrelay.kernels.choice import TRITON
from kvrelay.launch import checks
from kvrelay.launch.planning import notes, read_plan_inputs
from kvrelay.models.files import commit_of, has_tokenizer, has_weights
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import Model
from kvrelay.preflight.environment.temp_folder import temp_folder
from kvrelay.preflight.memory.advice import disaggregation_needs, suggestions, to_disaggregate
from kvrelay.preflight.memory.host import gib
from kvrelay.preflight.memory.plan import MemoryPlan, PlanInputs, Planner
from kvrelay.preflight.memory.pools import WorkerSize
from kvrelay.services.runtime import security
from kvrelay.services.runtime.network import bind
from kvrelay.services.telemetry.tracing import open_tracer
from kvrelay.services.worker.text_files import describe_text, named
from kvrelay.services.worker.tokenizer_source import find_tokenizer
from kvrelay.text.parser_names import unknown_parser_causes

Report = dict[str, Any]  # What --json prints.


@dataclass
class _Findings:
    """Collects problems: `serve` stops at its first one, but `plan` lists them all."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.problems += error.problems
        except StartError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def plan(config: PlanConfig) -> None:
    findings = _Findings()
    _check_flags(config, findings)
    if not config.gpus:
        _check_this_host(config, findings)
    try:
        report, text = _plan_model(config, findings)
    except StartError as error:
        problems = [str(error), *findings.problems]
        if not config.as_json:
            raise StartError("\n".join(problems)) from None
        print(json.dumps(_report_without_sizes(problems), indent=2))
        sys.exit(1)
    print(json.dumps(report, indent=2) if config.as_json else text)
    sys.exit(0 if report["fits"] else 1)


def _check_flags(config: PlanConfig, findings: _Findings) -> None:
    with findings.collecting():
        security.check(config)
    with findings.collecting():
        open_tracer(config.otlp_traces_endpoint)
    with findings.collecting():
        checks.check_ports_differ(config)
    findings.problems += unknown_parser_causes(config.extract(TextOptions))
    if config.gpus and config.kernels not in ("auto", TRITON):
        findings.problems.append(f"--kernels {config.kernels} does not run on --gpus.")


def _check_this_host(config: PlanConfig, findings: _Findings) -> None:
    with findings.collecting():
        bind(config.host, 0, "--port").close()
        for name in ("port", "grpc_port"):
            port = getattr(config, name)
            # A default port is often held by the very server whose successor is being planned.
            if port != PlanConfig.model_fields[name].default:
                bind(config.host, port, config.flag_name(name)).close()
    with findings.collecting():
        temp_folder()
    with findings.collecting():
        checks.check_redis(config)


def _plan_model(config: PlanConfig, findings: _Findings) -> tuple[Report, str]:
    """Returns the report, and the same as text for people."""
    inputs = read_plan_inputs(config, config.gpus)
    model = checks.open_model(config.model, inputs.engine)
    with findings.collecting():
        inputs = checks.for_family(inputs, model)
    engine = inputs.engine
    findings.notes += checks.revision_notes(config.model, model, engine)

    weights = open_weights(model, engine.method, dummy=True)
    sized_from = "config.json"
    needs_tokenizer = _needs_tokenizer(config, model)
    _check_text(config, model, findings, with_tokenizer=needs_tokenizer)
    if not engine.dummy and has_weights(config.model, model.folder):
        with findings.collecting():
            weights = open_weights(model, engine.method)
            sized_from = "the tensors' headers"
    with findings.collecting():
        checks.check_number_formats(engine, weights)
    findings.notes += weights.remarks
    if config.distributed_executor_backend == "ray" and not config.gpus:
        findings.notes.append("This is for this host alone. Name a Ray cluster's GPUs with --gpus.")

    planner = Planner(model, weights, engine.method)
    planned = planner.settle(inputs)
    report = _report(planner, planned, findings)
    report["sized_from"] = sized_from
    report["commit"] = commit_of(config.model, model.folder)
    report["tokenizer_checked"] = needs_tokenizer
    return report, _as_text(config.model, planned, report)


def _needs_tokenizer(config: PlanConfig, model: Model) -> bool:
    """Returns False for a folder with only a config, which stands in for a model of that shape.

    With dummy weights even such a folder is to be served, and so needs a tokenizer.
    """
    is_from_hub = commit_of(config.model, model.folder) is not None
    return (
        config.dummy
        or bool(config.tokenizer)
        or is_from_hub
        or has_weights(config.model, model.folder)
        or has_tokenizer(model.folder)
    )


def _check_text(
    config: PlanConfig, model: Model, findings: _Findings, *, with_tokenizer: bool
) -> None:
    # Templates, parsers and sampling defaults can be checked with an empty vocabulary.
    tokenizer_json = Tokenizer(BPE()).to_str()
    tokenizer_folder = model.folder
    if with_tokenizer:
        with findings.collecting():
            tokenizer = find_tokenizer(config.model, model.folder, config)
            tokenizer_folder = tokenizer.folder
            findings.notes += tokenizer.notes(config)
            tokenizer_json = tokenizer.read(trust_remote_code=config.trust_remote_code)
    text = named(config.extract(TextOptions), config.model)
    if unknown_parser_causes(text):  # Those are listed already, and must not hide other problems.
        text = text.with_changes(tool_call_parser="auto", reasoning_parser="auto")
    with findings.collecting():
        describe_text(model, tokenizer_json, text, tokenizer_folder=tokenizer_folder)


def _report(planner: Planner, planned: MemoryPlan, findings: _Findings) -> Report:
    inputs = planned.inputs
    engine = inputs.engine
    footprints = planner.footprints(engine.method)
    unsharded = footprints.of(RankOptions(), inputs.backend, engine.storage_dtype)

    def bytes_per_page(kind: type[KvGroup | StateGroup]) -> int:
        groups = [group for group in unsharded.groups if isinstance(group, kind)]
        return sum(page_bytes(group, engine.kv_dtype) for group in groups)

    windowed_page_bytes = sum(
        page_bytes(group, engine.kv_dtype)
        for group in unsharded.groups
        if isinstance(group, KvGroup) and group.history_tokens < math.inf
    )

    if planned.sizes:
        weight_bytes_per_gpu = max(size.weight_bytes for size in planned.sizes.values())
    else:  # The parallel size does not divide the model, so an even share is the best estimate.
        weight_bytes_per_gpu = unsharded.weight_bytes // inputs.ranks("decode")

    plan_notes = notes(planner, planned)
    gpus_to_disaggregate = None
    if disaggregated := to_disaggregate(planner, planned):
        gpus_to_disaggregate = disaggregated.inputs.hardware.gpus or None
        if not planned.fell_back:  # Otherwise the notes have this sentence already.
            plan_notes.append(disaggregation_needs(planner, planned))

    disk = inputs.hardware.disk
    if disk and not disk.is_writable and not disk.file_in_the_way:
        plan_notes.append(f"{engine.kv_disk_cache} cannot be written, so it will get no new pages.")

    return {
        "fits": planned.fits and not findings.problems,
        "dtype": engine.storage_dtype,
        "parameters": footprints.parameters,
        "weight_bytes_per_gpu": weight_bytes_per_gpu,
        "kv_bytes_per_token": bytes_per_page(KvGroup) // PAGE_TOKENS,
        "windowed_kv_bytes_per_token": windowed_page_bytes // PAGE_TOKENS,
        "state_bytes_per_request": bytes_per_page(StateGroup),
        "gpus": inputs.hardware.gpus,
        "colocated": planned.colocated,
        "gpus_to_disaggregate": gpus_to_disaggregate,
        "parallel_sizes_divide": bool(planned.sizes),
        "needed_bytes": planned.device_bytes,
        "usable_bytes": planned.usable_bytes,
        "host_bytes": planned.host_bytes,
        "workers": {
            role: {
                "count": planned.roles.count(role),
                **asdict(size),
                "tiers": asdict(planned.tiers[role]),
            }
            for role, size in planned.sizes.items()
        },
        "tier_bytes": planned.tier_bytes,
        "disk_cache": _disk_cache_report(inputs),
        "problems": [*planned.problems, *findings.problems],
        "suggestions": suggestions(planner, planned),
        "notes": [*plan_notes, *findings.notes],
    }


def _disk_cache_report(inputs: PlanInputs) -> Report | None:
    engine = inputs.engine
    if not engine.kv_disk_cache:
        return None
    disk = inputs.hardware.disk
    return {
        "folder": engine.kv_disk_cache,
        "limit_bytes": engine.disk_tier_bytes,
        "held_bytes": disk.held_bytes if disk else None,
        "free_bytes": disk.free_bytes if disk else None,
        "in_memory": disk.in_memory if disk else None,
    }


def _report_without_sizes(problems: list[str]) -> Report:
    """Returns the report on a model that could not even be sized."""
    return {
        "fits": False,
        "parameters": None,
        "weight_bytes_per_gpu": None,
        "kv_bytes_per_token": None,
        "problems": problems,
        "suggestions": [],
        "notes": [],
    }


def _as_text(model: str, planned: MemoryPlan, report: Report) -> str:
    parameters = _format_parameters(report["parameters"])
    lines = [f"{model}: {parameters} parameters, sized from {report['sized_from']}"]
    if not report["tokenizer_checked"]:
        lines.append("The folder has no weights and no tokenizer, which `serve` needs.")
    mode = "Colocated" if planned.colocated else "Disaggregated"
    lines.append(f"{mode}, on {planned.inputs.hardware}")
    if planned.sizes:
        lines += [*_worker_table(planned), "", *_totals(planned, report)]
    lines += ["", *report["notes"]]
    lines.append("It fits." if report["fits"] else "It will not start.")
    lines += report["problems"]
    lines += [f"  {suggestion}" for suggestion in report["suggestions"]]
    return "\n".join(lines)


def _worker_table(planned: MemoryPlan) -> list[str]:
    """Returns the lines of a table with a column for each role."""
    roles = list(planned.sizes)
    rows = {"": roles, "Workers": [str(planned.roles.count(role)) for role in roles]}

    def add_row(
        label: str, figure: Callable[[WorkerSize], int], to_text: Callable[[int], str] = gib
    ) -> None:
        add_values(label, [figure(size) for size in planned.sizes.values()], to_text)

    def add_values(label: str, values: list[int], to_text: Callable[[int], str] = gib) -> None:
        if any(values):
            rows[label] = [to_text(value) for value in values]

    on_gpus = planned.inputs.hardware.gpus > 0
    each = "a GPU" if on_gpus else "a rank"
    working_memory = "Activations and graphs" if on_gpus else "Activations and code"
    add_row("Tensor-parallel size", lambda size: size.ranks, str)
    add_row(f"Weights, {each}", lambda size: size.weight_bytes)
    add_row(f"Weights on the host, {each}", lambda size: size.offloaded_bytes)
    add_row(f"{working_memory}, {each}", lambda size: size.working_bytes)
    add_row(f"KV cache, {each}", lambda size: size.kv_bytes)
    add_row(f"Recurrent state, {each}", lambda size: size.state_bytes)
    add_row("Tokens of KV", lambda size: size.kv_cache_tokens, "{:,}".format)
    add_row("Tokens of KV, windowed layers", lambda size: size.window_cache_tokens, "{:,}".format)
    if planned.fits:
        label = f"Requests of {planned.context_tokens:,} tokens"
        add_row(label, lambda size: size.full_requests, "{:,}".format)

    tiers = planned.tiers.values()
    host_tier = "Host tier, pinned" if on_gpus else "Host tier"
    add_values(f"{host_tier}, a worker", [each.host_bytes for each in tiers])
    add_values("Tiers' buffers, a worker", [each.overhead_bytes for each in tiers])
    add_values("Tokens in the host tier", [each.host_tokens for each in tiers], "{:,}".format)
    add_values("Tokens in the disk tier", [each.disk_tokens for each in tiers], "{:,}".format)

    lines = []
    for label, cells in rows.items():
        lines.append(f"  {label:<34}" + "".join(f"{cell:>12}" for cell in cells))
    return lines


def _totals(planned: MemoryPlan, report: Report) -> list[str]:
    hardware = planned.inputs.hardware
    device_use = f"{gib(planned.device_bytes)} of {gib(planned.usable_bytes)} usable"
    if hardware.gpus:
        totals = {"Fullest GPU": device_use, "Host": gib(planned.host_bytes)}
        if hardware.host:
            totals["Host"] += f", where {hardware.host}"
    else:
        totals = {"Host": device_use}

    if disk := report["disk_cache"]:
        totals["Disk"] = f"{gib(disk['limit_bytes'])} for all workers in {disk['folder']}"
        if disk["free_bytes"] is not None:
            totals["Disk"] += (
                f", which holds {gib(disk['held_bytes'])} and has {gib(disk['free_bytes'])} free"
            )

    totals["KV"] = f"{gib(report['kv_bytes_per_token'])} a token"
    if windowed_bytes := report["windowed_kv_bytes_per_token"]:
        totals["KV"] += f", of which {gib(windowed_bytes)} only while it is within a window"
    if state_bytes := report["state_bytes_per_request"]:
        totals["KV"] += f", and {gib(state_bytes)} of state a request"
    handoff_bytes = planned.sizes["decode"].handoff_bytes
    totals["Handoff"] = f"{gib(handoff_bytes)} for a prompt of {planned.context_tokens:,} tokens"
    return [f"  {label:<13}{text}" for label, text in totals.items()]


def _format_parameters(count: int) -> str:
    if count >= 1e8:
        return f"{count / 1e9:,.2f} billion"
    return f"{count:,}"

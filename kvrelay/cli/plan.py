"""`kvrelay plan`: will it fit, and if not, what would?"""

import argparse
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

from tokenizers import Tokenizer
from tokenizers.models import BPE

from kvrelay.cli.flags import DEFAULT_PORTS
from kvrelay.config.api import TextOptions
from kvrelay.config.options import read
from kvrelay.config.parallel import RankOptions
from kvrelay.errors import CheckpointError, StartError
from kvrelay.graph.cache_specs import PAGE_TOKENS, KvGroup, StateGroup, page_bytes
from kvrelay.kernels.choice import TRITON
from kvrelay.launch import checks
from kvrelay.launch.held_socket import temp_folder
from kvrelay.launch.resolved_config import notes, read_setup
from kvrelay.models.files import commit_of, has_tokenizer, has_weights
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import Model
from kvrelay.preflight.memory.advice import disaggregation_needs, suggestions, to_disaggregate
from kvrelay.preflight.memory.host import gib
from kvrelay.preflight.memory.plan import Plan, Planner
from kvrelay.preflight.memory.pools import WorkerSize
from kvrelay.services.runtime import security
from kvrelay.services.runtime.network import bind
from kvrelay.services.telemetry.tracing import open_tracer
from kvrelay.services.worker.text_files import describe_text, named
from kvrelay.text.tokenizer_files import read_tokenizer

_FIGURES = ("parameters", "weight_bytes_per_gpu", "kv_bytes_per_token")


def plan(args: argparse.Namespace) -> None:
    findings = _Findings()
    _check_flags(args, findings)
    if not args.gpus:
        _check_this_host(args, findings)
    try:
        report, table = _work_out(args, findings)
    except StartError as error:
        problems = [*findings.problems, str(error)]
        if not args.json:
            raise StartError("\n".join(problems)) from None
        report = {"fits": False, **dict.fromkeys(_FIGURES), "problems": problems}
        report, table = report | {"suggestions": [], "notes": []}, []
    print(json.dumps(report, indent=2) if args.json else "\n".join(table + _verdict(report)))
    sys.exit(0 if report["fits"] else 1)


@dataclass
class _Findings:
    """`serve` stops at its first problem, and `plan` lists them all."""

    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @contextmanager
    def checking(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as error:
            self.problems += error.problems
        except StartError as error:
            if str(error) not in self.problems:
                self.problems.append(str(error))


def _check_flags(args: argparse.Namespace, findings: _Findings) -> None:
    with findings.checking():
        security.check(args)
    with findings.checking():
        open_tracer(args.otlp_traces_endpoint)
    with findings.checking():
        checks.check_ports_differ(args)
    if args.gpus and args.kernels not in ("auto", TRITON):
        findings.problems.append(f"--kernels {args.kernels} does not run on --gpus.")


def _check_this_host(args: argparse.Namespace, findings: _Findings) -> None:
    with findings.checking():
        bind(args.host, 0, "--port").close()
        for flag, port in (("--port", args.port), ("--grpc-port", args.grpc_port)):
            # A default port is often held by the very server whose successor is being planned.
            if port != DEFAULT_PORTS[flag]:
                bind(args.host, port, flag).close()
    with findings.checking():
        temp_folder()
    with findings.checking():
        checks.check_redis(args)


def _work_out(args: argparse.Namespace, findings: _Findings) -> tuple[dict[str, Any], list[str]]:
    setup = read_setup(args, args.gpus)
    engine = setup.engine
    model = checks.open_model(args.model, engine)
    findings.notes += checks.revision_notes(args.model, model, engine)
    weights, source = open_weights(model, engine.method, dummy=True), "config.json"
    has_text = _should_have_tokenizer(args, model)
    _check_text(args, model, findings, with_tokenizer=has_text)
    if not engine.dummy and has_weights(args.model, model.folder):
        with findings.checking():
            weights, source = open_weights(model, engine.method), "the tensors' headers"
    with findings.checking():
        checks.check_number_formats(engine, weights)
    findings.notes += weights.remarks
    if setup.parallel.distributed_executor_backend == "ray" and not args.gpus:
        findings.notes.append(
            "This is for this host alone. Name a Ray cluster's cards with --gpus."
        )
    planner = Planner(model, weights, engine.method)
    planned = planner.settle(setup)
    report = _report(planner, planned)
    report |= {"fits": planned.fits and not findings.problems, "sized_from": source}
    report["commit"] = commit_of(args.model, model.folder)
    report["tokenizer_checked"] = has_text
    report["problems"] += findings.problems
    report["notes"] += findings.notes
    heading = f"{args.model}: {_count(report['parameters'])} parameters, sized from {source}"
    if not has_text:
        heading += "\nThe folder has no weights and no tokenizer, which `serve` needs."
    return report, [heading, *_table(planned, report)]


def _should_have_tokenizer(args: argparse.Namespace, model: Model) -> bool:
    """A folder with only a config stands in for a model, unless it is to be served as a dummy."""
    return (
        args.load_format == "dummy"
        or commit_of(args.model, model.folder) is not None
        or has_weights(args.model, model.folder)
        or has_tokenizer(model.folder)
    )


def _check_text(
    args: argparse.Namespace, model: Model, findings: _Findings, *, with_tokenizer: bool
) -> None:
    # Templates, parsers and sampling defaults can be checked with an empty vocabulary.
    tokenizer_json = Tokenizer(BPE()).to_str()
    if with_tokenizer:
        with findings.checking():
            trusted_source = args.model if args.trust_remote_code else None
            tokenizer_json = read_tokenizer(model.folder, trusted_source)
    with findings.checking():
        describe_text(model, tokenizer_json, named(read(args, TextOptions), args.model))


def _report(planner: Planner, planned: Plan) -> dict[str, Any]:
    setup, engine, sizes = planned.setup, planned.setup.engine, planned.sizes
    footprints = planner.footprints(engine.method)
    whole = footprints.of(RankOptions(), setup.backend, engine.storage_dtype)
    kv_bytes, state_bytes = (
        sum(page_bytes(group, engine.kv_dtype) for group in whole.groups if isinstance(group, kind))
        for kind in (KvGroup, StateGroup)
    )
    even_share = whole.weight_bytes // setup.ranks("decode")  # where the size does not divide it
    apart, remarks = to_disaggregate(planner, planned), notes(planner, planned)
    if apart and not planned.fell_back:
        remarks.append(disaggregation_needs(planner, planned))
    return {
        "fits": planned.fits,
        "dtype": engine.storage_dtype,
        "parameters": footprints.parameters,
        "weight_bytes_per_gpu": max((s.weight_bytes for s in sizes.values()), default=even_share),
        "kv_bytes_per_token": kv_bytes // PAGE_TOKENS,
        "state_bytes_per_request": state_bytes,
        "gpus": setup.hardware.gpus,
        "colocated": planned.colocated,
        "gpus_to_disaggregate": (apart.setup.hardware.gpus or None) if apart else None,
        "parallel_sizes_divide": bool(sizes),
        "needed_bytes": planned.device_bytes,
        "usable_bytes": planned.usable_bytes,
        "host_bytes": planned.host_bytes,
        "workers": {
            role: {"count": planned.roles.count(role), **asdict(size)}
            for role, size in sizes.items()
        },
        "problems": list(planned.problems),
        "suggestions": suggestions(planner, planned),
        "notes": remarks,
    }


def _table(planned: Plan, report: dict[str, Any]) -> list[str]:
    hardware, sizes = planned.setup.hardware, planned.sizes
    mode = "colocated" if planned.colocated else "disaggregated"
    lines = [f"{mode.capitalize()}, on {hardware}"]
    if not sizes:
        return lines
    each = "a GPU" if hardware.gpus else "a rank"
    running = "Activations and graphs" if hardware.gpus else "Activations and code"
    figures: dict[str, tuple[Callable[[WorkerSize], int], Callable[[int], str]]] = {
        "Tensor-parallel size": (lambda size: size.ranks, str),
        f"Weights, {each}": (lambda size: size.weight_bytes, gib),
        f"Weights on the host, {each}": (lambda size: size.offloaded_bytes, gib),
        f"{running}, {each}": (lambda size: size.working_bytes, gib),
        f"KV cache, {each}": (lambda size: size.kv_bytes, gib),
        f"Recurrent state, {each}": (lambda size: size.state_bytes, gib),
        "Tokens of KV": (lambda size: size.kv_cache_tokens, "{:,}".format),
    }
    if planned.fits:
        label = f"Requests of {planned.context_tokens:,} tokens"
        figures[label] = (lambda size: size.full_requests, "{:,}".format)
    rows = {"": list(sizes), "Workers": [str(planned.roles.count(role)) for role in sizes]}
    for label, (figure, spell) in figures.items():
        if any(values := [figure(size) for size in sizes.values()]):
            rows[label] = [spell(value) for value in values]
    lines += [f"  {label:<34}" + "".join(f"{c:>12}" for c in row) for label, row in rows.items()]

    used = f"{gib(planned.device_bytes)} of {gib(planned.usable_bytes)} usable"
    host = gib(planned.host_bytes) + (f", where {hardware.host}" if hardware.host else "")
    state = report["state_bytes_per_request"]
    totals = {"Fullest GPU": used, "Host": host} if hardware.gpus else {"Host": used}
    totals["KV"] = f"{gib(report['kv_bytes_per_token'])} a token" + (
        f", and {gib(state)} of state a request" if state else ""
    )
    totals["Handoff"] = (
        f"{gib(sizes['decode'].handoff_bytes)} for a prompt of {planned.context_tokens:,} tokens"
    )
    return [*lines, "", *(f"  {label:<13}{text}" for label, text in totals.items())]


def _verdict(report: dict[str, Any]) -> list[str]:
    verdict = "It fits." if report["fits"] else "It will not start."
    fixes = [f"  {sentence}" for sentence in report["suggestions"]]
    return ["", *report["notes"], verdict, *report["problems"], *fixes]


def _count(parameters: int) -> str:
    if parameters >= 1e8:
        return f"{parameters / 1e9:,.2f} billion"
    return f"{parameters:,}"

"""`kvrelay status`: a running cluster's workers, KV tiers and audits."""

import json
import time
from contextlib import nullcontext, suppress
from typing import Any

import httpx
from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.config.commands import StatusConfig
from kvrelay.config.server import base_url
from kvrelay.errors import StartError

_WATCH_INTERVAL_S = 1.0
_TIMEOUT_S = 10.0
_LOG_WIDTH = 200  # Output that goes to a file has no edge to fit.
_STATE_STYLES = {"ready": "green", "draining": "yellow", "refused": "red", "lost": "red"}
# The label of each request count in /cluster.
_REQUEST_LABELS = {
    "open": "open",
    "queued": "queued",
    "migrations": "moved",
    "handovers": "handed over",
    "refused": "refused",
    "timed_out": "timed out",
}
_TIERS = ("pool", "host", "disk", "peer")
_VERDICTS = {"served": "The served reply was wrong.", "replay": "The replay was wrong."}


def status(config: StatusConfig) -> None:
    url = base_url(config.url)
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH

    with httpx.Client(headers=config.auth_headers, timeout=_TIMEOUT_S) as http:
        if config.watch:
            _watch(http, url, console, as_json=config.as_json)
            return
        cluster = _fetch_cluster(http, url)
    if config.as_json:
        print(json.dumps(cluster, indent=2))
    else:
        console.print(_view(url, cluster))
    ready_roles = {worker["role"] for worker in cluster["workers"] if worker["state"] == "ready"}
    if "decode" not in ready_roles:
        raise StartError("No decode worker is ready, so requests cannot be served.")


def _watch(http: httpx.Client, url: str, console: Console, *, as_json: bool) -> None:
    """Shows the cluster until Ctrl-C. It outlives the server, whose restart one may be watching."""
    redraws = console.is_terminal and not as_json
    live = Live(console=console, auto_refresh=False)
    with suppress(KeyboardInterrupt), live if redraws else nullcontext():
        while True:
            try:
                cluster = _fetch_cluster(http, url)
                view = _view(url, cluster)
            except StartError as error:
                cluster = {"error": str(error)}
                view = Text(str(error), style="red")
            if redraws:
                live.update(view, refresh=True)
            elif as_json:
                print(json.dumps(cluster), flush=True)
            else:
                console.print(view)
            time.sleep(_WATCH_INTERVAL_S)


def _fetch_cluster(http: httpx.Client, url: str) -> dict[str, Any]:
    try:
        response = http.get(f"{url}/cluster")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartError(f"No answer from {url} ({error}). Name the gateway with --url.") from None
    if response.status_code == httpx.codes.UNAUTHORIZED:
        raise StartError(f"{url} wants its key. Give it with --api-key or $KVRELAY_API_KEY.")
    with suppress(ValueError, LookupError, TypeError):
        body: dict[str, Any] = response.json()
        if response.is_server_error:
            raise StartError(f"{url} says: {body['error']['message']}")
        if response.is_success and {"redis", "workers"} <= set(body):
            return body
    raise StartError(f"{url}/cluster is not a kvrelay gateway's (HTTP {response.status_code}).")


def _view(url: str, cluster: dict[str, Any]) -> RenderableType:
    workers = cluster["workers"]
    counts = cluster.get("requests", {})
    requests = [f"{counts[key]} {label}" for key, label in _REQUEST_LABELS.items() if key in counts]
    problems = [f"{worker['id']}: {worker['problem']}" for worker in workers if worker["problem"]]
    audits = cluster.get("audits")  # A server of an earlier release has no audits, and no tiers.
    parts: list[RenderableType] = [
        Text(f"{url}  Redis: {cluster['redis']}", style="bold"),
        Text(f"Requests: {', '.join(requests)}"),
    ]
    if audits:
        parts.append(Text(_describe_audits(audits)))
    parts.append(_worker_table(workers) if workers else Text("No workers."))
    if any(worker.get("tiers") for worker in workers):
        parts += [Text(), _tier_table(workers)]
    parts += [Text(problem, style="red") for problem in problems]
    if audits and audits["mismatched"]:
        parts += [Text(), *_mismatch_lines(audits)]
    return Group(*parts)


def _describe_audits(audits: dict[str, Any]) -> str:
    if not audits["fraction"]:
        return "Audits: off"
    counts = [f"{audits[key]:,} {key}" for key in ("matched", "mismatched", "skipped", "open")]
    return f"Audits of {100 * audits['fraction']:g}% of replies: {', '.join(counts)}"


def _mismatch_lines(audits: dict[str, Any]) -> list[Text]:
    count = audits["mismatched"]
    replies = (
        "1 reply differed from its" if count == 1 else f"{count:,} replies differed from their"
    )
    lines = [Text(f"AUDIT MISMATCH: {replies} replay.", style="bold white on red")]
    for mismatch in audits["recent_mismatches"]:
        sentences = [
            f"{mismatch['time']} {mismatch['request_id']!r}, served by "
            f"{' and '.join(mismatch['served_by'])} and replayed by {mismatch['replayed_by']}, "
            f"differs in {mismatch['difference']}.",
            _VERDICTS.get(mismatch["wrong_side"], "It is not known which was wrong."),
        ]
        if mismatch["dropped"]:
            sentences.append(f"Caches dropped: {', '.join(mismatch['dropped'])}.")
        lines.append(Text(" ".join(sentences), style="red"))
    return lines


def _tier_table(workers: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    table.add_column("Worker", no_wrap=True)
    table.add_column("Tier")
    for title in ("Holds", "Of", "Page hits", "Read", "Written", "Failed"):
        table.add_column(title, justify="right")
    for worker in workers:
        names = [name for name in _TIERS if name in worker["tiers"]]
        for name in names:
            label = worker["id"] if name == names[0] else ""
            table.add_row(label, name, *_tier_figures(name, worker["tiers"][name]))
    return table


def _tier_figures(name: str, tier: dict[str, int]) -> list[RenderableType]:
    """Leaves out what has no meaning: a peer's size, and copies between the pool and itself."""
    held = ["", ""] if name == "peer" else [decimal(tier["bytes"]), decimal(tier["capacity_bytes"])]
    figures: list[RenderableType] = [*held, f"{tier['hits']:,}"]
    if name != "pool":
        figures += [decimal(tier["bytes_read"]), decimal(tier["bytes_written"])]
        figures.append(Text(f"{tier['failures']:,}", style="yellow" if tier["failures"] else ""))
    return figures


def _worker_table(workers: list[dict[str, Any]]) -> Table:
    table = Table(box=None, pad_edge=False, collapse_padding=True)
    table.add_column("Worker", no_wrap=True)
    table.add_column("State")
    for title in ("Run", "Wait", "Pages", "Used", "Cached", "Quar.", "KV moved", "Exact"):
        table.add_column(title, justify="right")
    for worker in workers:
        state = Text(worker["state"], style=_STATE_STYLES.get(worker["state"], ""))
        table.add_row(worker["id"], state, *_worker_figures(worker))
    return table


def _worker_figures(worker: dict[str, Any]) -> list[str]:
    pages = worker["blocks"]
    if not pages["total"]:  # The worker did not answer.
        return []
    counts = [worker["running"], worker["waiting"]]
    counts += [pages[state] for state in ("total", "used", "cached", "quarantined")]
    moved_bytes = worker["transfer"]["bytes_sent"] + worker["transfer"]["bytes_received"]
    exact = "yes" if worker["exact"] else "no"
    return [*(f"{count:,}" for count in counts), decimal(moved_bytes), exact]

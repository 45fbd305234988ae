"""`kvrelay status`: a running cluster's workers and pools."""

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
    "refused": "refused",
    "timed_out": "timed out",
}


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
    return Group(
        Text(f"{url}  Redis: {cluster['redis']}", style="bold"),
        Text(f"Requests: {', '.join(requests)}"),
        _worker_table(workers) if workers else Text("No workers."),
        *(Text(problem, style="red") for problem in problems),
    )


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

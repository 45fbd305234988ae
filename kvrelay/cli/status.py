"""`kvrelay status`: a running cluster's workers and pools."""

import argparse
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

from kvrelay.config.server import base_url, key_headers
from kvrelay.errors import StartError

_WATCH_S = 1.0
_TIMEOUT_S = 10.0
_STATE_STYLES = {"ready": "green", "draining": "yellow", "refused": "red", "lost": "red"}
_COUNTS = {
    "open": "open",
    "queued": "queued",
    "migrations": "moved",
    "refused": "refused",
    "timed_out": "timed out",
}


def status(args: argparse.Namespace) -> None:
    url, headers = base_url(args.url), key_headers(args.api_key)
    console = Console(highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = 200  # a log has no edge to fit

    with httpx.Client(headers=headers, timeout=_TIMEOUT_S) as http:
        if args.watch:
            _watch(http, url, console, as_json=args.json)
            return
        cluster = _fetch(http, url)
    if args.json:
        print(json.dumps(cluster, indent=2))
    else:
        console.print(_view(url, cluster))
    if not any(w["role"] == "decode" and w["state"] == "ready" for w in cluster["workers"]):
        raise StartError("No decode worker is ready, so requests cannot be served.")


def _watch(http: httpx.Client, url: str, console: Console, *, as_json: bool) -> None:
    """Outlives the server, because a restart is just what one watches."""
    redraws = console.is_terminal and not as_json
    live = Live(console=console, auto_refresh=False)
    with suppress(KeyboardInterrupt), live if redraws else nullcontext():
        while True:
            try:
                cluster = _fetch(http, url)
                view = _view(url, cluster)
            except StartError as error:
                cluster, view = {"error": str(error)}, Text(str(error), "red")
            if redraws:
                live.update(view, refresh=True)
            elif as_json:
                print(json.dumps(cluster), flush=True)
            else:
                console.print(view)
            time.sleep(_WATCH_S)


def _fetch(http: httpx.Client, url: str) -> dict[str, Any]:
    try:
        response = http.get(f"{url}/cluster")
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise StartError(f"No answer from {url} ({error}). Name the gateway with --url.") from None
    if response.status_code == 401:
        raise StartError(f"{url} wants its key. Give it with --api-key or $KVRELAY_API_KEY.")
    with suppress(ValueError, LookupError, TypeError):
        body: dict[str, Any] = response.json()
        if response.is_server_error:
            raise StartError(f"{url} says: {body['error']['message']}")
        if response.is_success and {"redis", "workers"} <= set(body):
            return body
    raise StartError(f"{url}/cluster is not a kvrelay gateway's (HTTP {response.status_code}).")


def _view(url: str, cluster: dict[str, Any]) -> RenderableType:
    table = Table("Worker", "State", box=None, pad_edge=False, collapse_padding=True)
    table.columns[0].no_wrap = True
    for title in ("Run", "Wait", "Pages", "Used", "Cached", "Quar.", "KV moved"):
        table.add_column(title, justify="right")
    for worker in cluster["workers"]:
        state = Text(worker["state"], _STATE_STYLES.get(worker["state"], ""))
        table.add_row(worker["id"], state, *_figures(worker))
    counts = cluster.get("requests", {})
    requests = ", ".join(f"{counts[key]} {word}" for key, word in _COUNTS.items() if key in counts)
    return Group(
        Text(f"{url}  Redis: {cluster['redis']}", "bold"),
        Text(f"Requests: {requests}"),
        table if cluster["workers"] else Text("No workers."),
        *(Text(f"{w['id']}: {w['problem']}", "red") for w in cluster["workers"] if w["problem"]),
    )


def _figures(worker: dict[str, Any]) -> list[str]:
    pages, transfer = worker["blocks"], worker["transfer"]
    if not pages["total"]:  # it did not answer
        return []
    counts = [pages[state] for state in ("total", "used", "cached", "quarantined")]
    moved = decimal(transfer["bytes_sent"] + transfer["bytes_received"])
    return [*(f"{n:,}" for n in (worker["running"], worker["waiting"], *counts)), moved]

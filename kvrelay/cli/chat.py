"""`kvrelay chat`: talks to a running server from a terminal."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from kvrelay.config.server import base_url, key_headers
from kvrelay.errors import StartError

_DIM, _PLAIN = "\x1b[2m", "\x1b[0m"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not drive the terminal


class _Refused(StartError):
    """The server is there, so the chat can go on."""


def chat(args: argparse.Namespace) -> None:
    url, headers = base_url(args.url), key_headers(args.api_key)
    timeout = httpx.Timeout(None, connect=5)
    try:
        with httpx.Client(base_url=url, headers=headers, timeout=timeout) as client:
            _converse(client, args)
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise StartError(f"No answer from {url}: {error}. Is `kvrelay serve` running?") from None


def _converse(client: httpx.Client, args: argparse.Namespace) -> None:
    model = args.model_name or _first_model(client)
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    limit = {"max_tokens": args.max_tokens} if args.max_tokens else {}
    history = list(opening)
    terminal = args.quick is None and sys.stdin.isatty()
    if terminal:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        print(f"{model}\n/clear starts again, Ctrl-C stops a reply, and Ctrl-D leaves.")
    for line in _lines(terminal) if args.quick is None else [args.quick]:
        if line.strip() == "/clear":
            history = list(opening)
            continue
        asked = [*history, {"role": "user", "content": line}]
        try:
            answer = _show_reply(client, {"model": model, "messages": asked, **limit}, terminal)
        except _Refused as error:
            if not terminal:
                raise
            print(error, file=sys.stderr)
        else:
            history = [*asked, {"role": "assistant", "content": answer}]


def _lines(terminal: bool) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if (line := input("> " if terminal else "")).strip():
                yield line
    if terminal:
        print()


def _first_model(client: httpx.Client) -> str:
    response = client.get("/v1/models")
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise _refusal(response) from None


def _show_reply(client: httpx.Client, request: dict[str, Any], terminal: bool) -> str:
    """Reasoning goes to standard error, so that a pipe gets only the answer."""
    answer: list[str] = []
    reasoned = False
    dim, plain = (_DIM, _PLAIN) if sys.stderr.isatty() else ("", "")
    try:
        for delta in _deltas(client, request):
            if thought := delta.get("reasoning") or delta.get("reasoning_content"):
                print(dim + _CONTROLS.sub("", thought) + plain, end="", file=sys.stderr, flush=True)
                reasoned = True
            if text := delta.get("content"):
                if reasoned and not answer:
                    print(file=sys.stderr, flush=True)
                print(_CONTROLS.sub("", text), end="", flush=True)
                answer.append(text)
    except KeyboardInterrupt:  # closes the connection, which ends the request
        if not terminal:
            raise
    print()
    return "".join(answer)


def _deltas(client: httpx.Client, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with client.stream("POST", "/v1/chat/completions", json=request | {"stream": True}) as response:
        if not response.is_success:
            response.read()
            raise _refusal(response)
        for line in response.iter_lines():
            if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                event = json.loads(data)
                if "error" in event:
                    raise _Refused(f"\nThe reply failed: {event['error']['message']}")
                yield from (choice["delta"] for choice in event["choices"])


def _refusal(response: httpx.Response) -> _Refused:
    try:
        cause = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        cause = response.text[:300]
    return _Refused(f"{response.url} answered {response.status_code}: {cause}")

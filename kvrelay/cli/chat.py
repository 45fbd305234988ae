"""`kvrelay chat`: talks to a running server from a terminal."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import httpx

from kvrelay.config.commands import ChatConfig
from kvrelay.config.server import base_url
from kvrelay.errors import StartError

_TIMEOUT = httpx.Timeout(None, connect=5)
_MAX_QUOTED_CHARACTERS = 300
_ANSI_DIM = "\x1b[2m"
_ANSI_RESET = "\x1b[0m"
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _RefusedError(StartError):
    """One request failed. The server is there, so an interactive chat can go on."""


def chat(config: ChatConfig) -> None:
    url = base_url(config.url)
    try:
        with httpx.Client(base_url=url, headers=config.auth_headers, timeout=_TIMEOUT) as client:
            _converse(client, config)
    except (httpx.TransportError, httpx.InvalidURL) as error:
        raise StartError(f"No answer from {url}: {error}. Is `kvrelay serve` running?") from None


def _converse(client: httpx.Client, config: ChatConfig) -> None:
    model = config.model_name or _first_model(client)
    settings: dict[str, Any] = {"model": model, "stream": True}
    if config.max_tokens:
        settings["max_tokens"] = config.max_tokens
    opening = [{"role": "system", "content": config.system_prompt}] if config.system_prompt else []

    interactive = config.quick is None and sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (It gives input() editing and history.)
        print(f"{model}\n/clear starts again, Ctrl-C stops a reply, and Ctrl-D leaves.")

    history = opening
    lines = _input_lines(interactive) if config.quick is None else [config.quick]
    for line in lines:
        if line.strip() == "/clear":
            history = opening
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            answer = _show_reply(client, settings | {"messages": messages}, interactive)
        except _RefusedError as error:
            if not interactive:
                raise
            print(error, file=sys.stderr)
        else:
            history = [*messages, {"role": "assistant", "content": answer}]


def _input_lines(interactive: bool) -> Iterator[str]:
    """Yields the lines of standard input that are not blank."""
    with suppress(EOFError):
        while True:
            line = input("> " if interactive else "")
            if line.strip():
                yield line
    if interactive:
        print()


def _first_model(client: httpx.Client) -> str:
    response = client.get("/v1/models")
    try:
        return str(response.json()["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        raise _refusal(response) from None


def _show_reply(client: httpx.Client, request: dict[str, Any], interactive: bool) -> str:
    """Prints a reply as it arrives, and returns its answer.

    Reasoning goes to standard error, so that a pipe gets only the answer.
    """
    answer: list[str] = []
    has_reasoned = False
    try:
        for delta in _stream_deltas(client, request):
            if reasoning := delta.get("reasoning") or delta.get("reasoning_content"):
                _show_reasoning(reasoning)
                has_reasoned = True
            if content := delta.get("content"):
                if has_reasoned and not answer:
                    print(file=sys.stderr, flush=True)
                print(_printable(content), end="", flush=True)
                answer.append(content)
    except KeyboardInterrupt:  # This closes the connection, which ends the request.
        if not interactive:
            raise
    print()
    return "".join(answer)


def _show_reasoning(reasoning: str) -> None:
    text = _printable(reasoning)
    if sys.stderr.isatty():
        text = _ANSI_DIM + text + _ANSI_RESET
    print(text, end="", file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    """Drops control characters, with which a reply could drive the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)


def _stream_deltas(client: httpx.Client, request: dict[str, Any]) -> Iterator[dict[str, Any]]:
    with client.stream("POST", "/v1/chat/completions", json=request) as response:
        if not response.is_success:
            response.read()
            raise _refusal(response)
        for line in response.iter_lines():
            if not line.startswith("data:"):
                continue
            data = line.removeprefix("data:").strip()
            if data == "[DONE]":
                continue
            event = json.loads(data)
            if "error" in event:
                raise _RefusedError(f"\nThe reply failed: {event['error']['message']}")
            for choice in event["choices"]:
                yield choice["delta"]


def _refusal(response: httpx.Response) -> _RefusedError:
    try:
        cause = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        cause = response.text[:_MAX_QUOTED_CHARACTERS]
    return _RefusedError(f"{response.url} answered {response.status_code}: {cause}")

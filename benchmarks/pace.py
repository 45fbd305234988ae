"""Measures whether the host keeps pace with a GPU, with a back end that only waits, 13 ms a step.

The gateway, the router and the worker are the real ones, each in its own process. All figures are
from the steady state, in which every stream is decoding. Each is the median of the rounds.
"""

import argparse
import asyncio
import json
import shlex
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from itertools import cycle, islice, product
from pathlib import Path
from typing import Any

import httpx
import uvloop
from tokenizers import Tokenizer

from benchmarks import command
from benchmarks.servers import RunningServer, Server, cpu_s, find_service, running, thread_cpu_s
from benchmarks.waiting.simulation import FOLDER_VARIABLE, STEP_S, Script, SimulatedStream
from kvrelay.bench import events
from kvrelay.errors import StartError

Figures = dict[str, float]  # by the heading of the figure's column

_OWN_NAME = "kvrelay"
_OWN_COMMAND = (sys.executable, "-m", "benchmarks.waiting", "serve", "{model}", "--port", "{port}")
_MAX_MODEL_LEN = 20_480
_SHAPE = {
    "num_hidden_layers": "1",
    "hidden_size": "32",
    "intermediate_size": "32",
    "num_attention_heads": "1",
    "num_key_value_heads": "1",
    "max_position_embeddings": str(_MAX_MODEL_LEN),
}
_MAX_STREAMS = 128
_SERVER_FLAGS = shlex.split(
    "--grpc-port 0 --prefill-workers 0 --kernels triton-interpreter --dtype float16 "
    f"--max-num-seqs {_MAX_STREAMS} --max-num-batched-tokens 8192 "
    f"--kv-cache-tokens {_MAX_STREAMS * _MAX_MODEL_LEN}"
)
# Under the grammar, each quotation mark ends a string.
_PASSAGE = (
    ' The ferry left the harbour at dawn, and the captain called it "a fine day for a crossing." '
    "By noon the wind had turned, so we waited behind the island until the rain had passed."
)
_NOTE = {
    "type": "object",
    "properties": {"note": {"type": "string"}, "urgent": {"type": "boolean"}},
    "required": ["note", "urgent"],
    "additionalProperties": False,
}
_ENDLESS_NOTES = {"type": "array", "items": _NOTE, "minItems": 1000}
_PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
_NGRAM_FLAGS = ("--speculative-config", '{"method": "ngram", "num_speculative_tokens": 3}')
_WARM_UP_EVENTS = 16  # of each stream
_MIN_PROMPT_TOKENS = 8
_POLL_S = 0.02
_IDLE_S = 0.3
_ROUND_TIMEOUT_S = 600.0


@dataclass(frozen=True)
class Case:
    streams: int
    # This is a stream's length in the middle of the measurement, if all start at once.
    context: int
    fields: dict[str, Any] = field(default_factory=dict)  # of each request
    flags: tuple[str, ...] = ()  # of the server


CASES = {
    "plain": Case(streams=64, context=1024),
    "penalties": Case(streams=64, context=1024, fields=_PENALTIES),
    "grammar": Case(
        streams=64, context=1024, fields={"structured_outputs": {"json": _ENDLESS_NOTES}}
    ),
    "drafts": Case(streams=64, context=1024, flags=_NGRAM_FLAGS),
    "short": Case(streams=_MAX_STREAMS, context=128),
    "long": Case(streams=_MAX_STREAMS, context=16_000),
}


class Client:
    """Reads one endless stream. It only counts the events, since it shares the server's cores."""

    def __init__(self, request: httpx.Request) -> None:
        self.events = 0
        self._last_events = (b"", b"")  # An error is followed by [DONE].
        self.reading = asyncio.create_task(events.post(request, self._on_event))

    def _on_event(self, data: bytes) -> None:
        self.events += 1
        self._last_events = (self._last_events[1], data)

    def check_still_reading(self) -> None:
        if not self.reading.done():
            return
        problem = self.reading.exception() or self.reading.result().text or self._last_events[0]
        raise StartError(f"A stream ended early: {problem!s}")


class Bench:
    """Measures the cases on one running server."""

    def __init__(
        self, started: RunningServer, stream: SimulatedStream, passage: list[int], tokens: int
    ) -> None:
        """Each measurement lasts for `tokens` tokens a stream."""
        self._started = started
        self._stream = stream
        self._passage = passage
        self._tokens = tokens
        self._pids = {
            service: find_service(started.process, service).pid
            for service in ("decode", "router", "gateway")
        }

    async def measure(self, case: Case) -> Figures:
        requests = [self._request(case, number) for number in range(case.streams)]
        clients = [Client(request) for request in requests]
        try:
            await _until(lambda: min(each.events for each in clients) >= _WARM_UP_EVENTS, clients)
            before = self._totals(clients)
            last_token = before["tokens"] + case.streams * self._tokens
            await _until(lambda: self._stream.read().tokens >= last_token, clients)
            after = self._totals(clients)
        finally:
            for client in clients:
                client.reading.cancel()
        await self._wait_until_idle()
        return _figures({name: after[name] - before[name] for name in after})

    async def _wait_until_idle(self) -> None:
        """Waits until the worker has dropped the cancelled streams, and so makes no more tokens."""
        tokens = None
        while tokens != self._stream.read().tokens:
            tokens = self._stream.read().tokens
            await asyncio.sleep(_IDLE_S)

    def _request(self, case: Case, number: int) -> httpx.Request:
        tokens_before_middle = _WARM_UP_EVENTS + self._tokens // 2
        prompt_tokens = max(_MIN_PROMPT_TOKENS, case.context - tokens_before_middle)
        body = {
            "model": self._started.target.model,
            "prompt": list(islice(cycle(self._passage), prompt_tokens)),
            "cache_salt": f"stream {number}",  # The streams share no page.
            "max_tokens": _MAX_MODEL_LEN - prompt_tokens,
            "temperature": 0.8,
            "top_p": 0.95,
            "stream": True,
            **case.fields,
        }
        return httpx.Request("POST", f"{self._started.url}/v1/completions", json=body)

    def _totals(self, clients: Sequence[Client]) -> dict[str, float]:
        reading = self._stream.read()
        worker_pid = self._pids["decode"]
        return {
            "wall_s": reading.at_s,
            "busy_s": reading.busy_s,
            "tokens": reading.tokens,
            "events": sum(client.events for client in clients),
            "loop_s": thread_cpu_s(worker_pid, thread_id=worker_pid),
            "worker_s": cpu_s(worker_pid),
            "router_s": cpu_s(self._pids["router"]),
            "gateway_s": cpu_s(self._pids["gateway"]),
        }


async def _until(is_done: Callable[[], bool], clients: Sequence[Client]) -> None:
    try:
        async with asyncio.timeout(_ROUND_TIMEOUT_S):
            while not is_done():
                for client in clients:
                    client.check_still_reading()
                await asyncio.sleep(_POLL_S)
    except TimeoutError:
        raise StartError(f"The streams got too few tokens in {_ROUND_TIMEOUT_S:g} s.") from None


def _figures(spent: dict[str, float]) -> Figures:
    tokens = spent["tokens"]
    return {
        "busy %": 100 * spent["busy_s"] / spent["wall_s"],
        "tokens/step": tokens * STEP_S / spent["busy_s"],
        "tokens/s": tokens / spent["wall_s"],
        # This is below 1 if the clients get tokens late, or several at a time.
        "events/token": spent["events"] / tokens,
        "loop µs": 1e6 * spent["loop_s"] / tokens,
        "worker µs": 1e6 * spent["worker_s"] / tokens,
        "router µs": 1e6 * spent["router_s"] / tokens,
        "gateway µs": 1e6 * spent["gateway_s"] / tokens,
        "relay µs": 1e6 * (spent["router_s"] + spent["gateway_s"]) / tokens,
    }


@asynccontextmanager
async def _bench_of(server: Server, passage: list[int], tokens: int) -> AsyncIterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="kvrelay-pace-") as folder:
        Script.save(Path(folder), passage)
        stream = SimulatedStream(Path(folder))
        async with running(server, env={FOLDER_VARIABLE: folder}) as started:
            if not stream.read().tokens:
                raise StartError(f"Its back end does not use the stream in ${FOLDER_VARIABLE}.")
            yield Bench(started, stream, passage, tokens)


async def measure_servers(
    servers: Sequence[Server], cases: Sequence[str], passage: list[int], args: argparse.Namespace
) -> dict[str, dict[str, Figures]]:
    """Returns the median figures, by case and then by server.

    Cases and servers take turns within each round, because a shared machine's speed drifts.
    """
    rounds: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    async with AsyncExitStack() as stack:
        benches = {
            server.name: await stack.enter_async_context(_bench_of(server, passage, args.tokens))
            for server in servers
        }
        for _, case, server in product(range(args.rounds), cases, benches):
            figures = await benches[server].measure(CASES[case])
            rounds[case, server].append(figures)
            shown = {column: round(value, 2) for column, value in figures.items()}
            command.say(f"{server}, {case}: {json.dumps(shown, ensure_ascii=False)}")
    return {case: {server: _medians(rounds[case, server]) for server in benches} for case in cases}


def _medians(rounds: Sequence[Figures]) -> Figures:
    return {column: statistics.median(each[column] for each in rounds) for column in rounds[0]}


def table(results: dict[str, dict[str, Figures]]) -> str:
    """Lays out the figures, which are by case and then by server, with our ratios to each peer."""
    rows = []
    for case, by_server in results.items():
        own = by_server[_OWN_NAME]
        rows = rows or [["case", "server", *own]]
        for server, figures in by_server.items():
            rows.append([case, server, *(f"{value:,.2f}" for value in figures.values())])
        for server, figures in by_server.items():
            if server != _OWN_NAME:
                ratios = (f"{own[column] / figures[column]:.2f}" for column in own)
                rows.append([case, f"{_OWN_NAME} / {server}", *ratios])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def _parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    command.add_model_flags(parser)
    parser.set_defaults(shape=list(_SHAPE.items()))
    parser.add_argument(
        "--cases", nargs="+", choices=CASES, default=list(CASES), help="(default all)"
    )
    parser.add_argument(
        "--peer",
        type=command.assignment,
        action="append",
        default=[],
        metavar="NAME=COMMAND",
        help="another `kvrelay serve` with a waiting back end, by a command with {model} and "
        "{port}. The benchmark adds its flags. May be repeated",
    )
    parser.add_argument(
        "--rounds", type=command.positive_int, default=3, help="(default %(default)s)"
    )
    parser.add_argument(
        "--tokens",
        type=command.positive_int,
        default=192,
        help="that each stream gets in a round (default %(default)s)",
    )
    return parser.parse_args()


def _commands(peers: Sequence[tuple[str, str]]) -> dict[str, Sequence[str]]:
    commands: dict[str, Sequence[str]] = {_OWN_NAME: _OWN_COMMAND}
    for name, text in peers:
        if name in commands:
            raise StartError(f"Two servers are named {name}.")
        if "{port}" not in text or "{model}" not in text:
            raise StartError(f"--peer {name}: the command needs {{model}} and {{port}}.")
        commands[name] = shlex.split(text)
    return commands


def main() -> None:
    args = _parse_flags()
    commands = _commands(args.peer)
    results: dict[str, dict[str, Figures]] = {name: {} for name in args.cases}
    with command.model_folder(args) as model:
        tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
        passage = tokenizer.encode(_PASSAGE, add_special_tokens=False).ids
        # Cases with the same flags share a start of each server.
        for case_flags in dict.fromkeys(CASES[name].flags for name in results):
            cases = [name for name in results if CASES[name].flags == case_flags]
            flags = [*_SERVER_FLAGS, *case_flags, *command.engine_flags(args)]
            servers = [
                Server(name, (*(word.replace("{model}", str(model)) for word in words), *flags))
                for name, words in commands.items()
            ]
            results |= uvloop.run(measure_servers(servers, cases, passage, args))
    print(table(results))
    print(
        "Times are CPU time a token. `loop` is the worker's event loop, which `worker` includes. "
        "`relay` is the router and the gateway."
    )


if __name__ == "__main__":
    command.run(main)

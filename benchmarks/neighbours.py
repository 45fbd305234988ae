"""Measures how much a greedy client slows another client down, and what memory it takes.

It serves the real model with the default settings. Beside each greedy client, a second one sends
short requests one after another. The report names each greedy client after its function.
"""

import argparse
import asyncio
import io
import json
import statistics
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import httpx
import psutil

from benchmarks.command import say
from benchmarks.servers import KVRELAY, find_service
from kvrelay.services.runtime import open_files
from support.processes import REAL_MODEL, Served

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
SHORT_CHAT = {"messages": QUESTION, "max_tokens": 16, "ignore_eos": True}
SHORT_CHOICE = {"messages": QUESTION, "structured_outputs": {"choice": ["yes", "no"]}}
GREEDY_S = 15  # A greedy client that would not end by itself is stopped after this long.
HEAD_START_S = 0.5  # The greedy client begins this long before the other one.
BURST_REQUESTS = 5000
WITH_USUAL_FILE_LIMIT = ["prlimit", "--nofile=1024:", *KVRELAY]
_RESET_PEAK_RSS = "5"  # when written to /proc/PID/clear_refs

Body = dict[str, Any]
GreedyClient = Callable[[httpx.AsyncClient], Coroutine[None, None, None]]


async def _hold_sockets(http: httpx.AsyncClient, count: int, sent: bytes) -> None:
    """Opens connections, sends the same bytes on each, and then leaves them idle."""
    writers = []
    try:
        for _ in range(count):
            _, writer = await asyncio.open_connection(http.base_url.host, http.base_url.port)
            writer.write(sent)
            writers.append(writer)
        await asyncio.sleep(GREEDY_S)
    finally:
        for writer in writers:
            writer.transport.abort()


async def nobody(http: httpx.AsyncClient) -> None:
    await asyncio.sleep(GREEDY_S / 3)


async def silent_sockets(http: httpx.AsyncClient) -> None:
    await _hold_sockets(http, count=1100, sent=b"")


async def unfinished_bodies(http: httpx.AsyncClient) -> None:
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 16000000\r\n\r\n"
    await _hold_sockets(http, count=60, sent=head.encode() + b" " * 15_900_000)


async def many_long_choices(http: httpx.AsyncClient) -> None:
    body = {"messages": QUESTION, "n": 128, "max_tokens": 4000, "ignore_eos": True}
    await _abandon_later(http.post(CHAT, json=body))


async def many_logprobs(http: httpx.AsyncClient) -> None:
    body = {"messages": QUESTION, "n": 128, "max_tokens": 250, "ignore_eos": True}
    request = http.post(CHAT, json=body | {"logprobs": True, "top_logprobs": 20})
    (await request).raise_for_status()


async def huge_tokenize(http: httpx.AsyncClient) -> None:
    for _ in range(3):
        await http.post("/tokenize", json={"prompt": "a b,c.d!" * 500_000})


async def many_bad_words(http: httpx.AsyncClient) -> None:
    words = [f"{number:04}" * 256 for number in range(128)]
    body = {"messages": QUESTION, "n": 100, "max_tokens": 4000, "ignore_eos": True}
    await _abandon_later(http.post(CHAT, json=body | {"bad_words": words}))


async def slow_regexes(http: httpx.AsyncClient) -> None:
    def ask(number: int) -> Awaitable[httpx.Response]:
        regex = r"\w*" * 5000 + str(number)
        return http.post(CHAT, json={"messages": QUESTION, "structured_outputs": {"regex": regex}})

    for reply in await asyncio.gather(*map(ask, range(4))):
        assert "to compile" in reply.text, reply.text


async def _abandon_later(request: Awaitable[httpx.Response]) -> None:
    """Lets a request run for `GREEDY_S`, which it must outlast, and then cancels it."""
    task = asyncio.ensure_future(request)
    done, _ = await asyncio.wait([task], timeout=GREEDY_S)
    task.cancel()
    assert not done, task.result().text


# Each greedy client is paired with the kind of short request that it could hold up.
SCENARIOS: list[tuple[GreedyClient, Body]] = [
    (nobody, SHORT_CHAT),
    (silent_sockets, SHORT_CHAT),
    (unfinished_bodies, SHORT_CHAT),
    (many_long_choices, SHORT_CHAT),
    (many_logprobs, SHORT_CHAT),
    (huge_tokenize, SHORT_CHAT),
    (many_bad_words, SHORT_CHAT),
    (nobody, SHORT_CHOICE),
    (slow_regexes, SHORT_CHOICE),
]


class PeakMemory:
    """A service's peak resident memory since this object was made, plus its children's peaks."""

    def __init__(self, served: Served, service: str) -> None:
        self._process = find_service(psutil.Process(served.process.popen.pid), service)
        Path(f"/proc/{self._process.pid}/clear_refs").write_text(_RESET_PEAK_RSS)

    def mib(self) -> int:
        processes = [self._process, *self._process.children()]
        return sum(map(_peak_kib, processes)) // 1024


def _peak_kib(process: psutil.Process) -> int:
    for line in Path(f"/proc/{process.pid}/status").read_text().splitlines():
        if line.startswith("VmHWM"):
            return int(line.split()[1])
    return 0  # A zombie has no such line.


async def latencies_beside(url: str, greedy: GreedyClient, short_request: Body) -> str:
    """Repeats a short request while the greedy client runs, and describes its latencies."""
    times_s: list[float] = []
    async with httpx.AsyncClient(base_url=url, timeout=600) as http:
        greedy_task = asyncio.create_task(greedy(http))
        await asyncio.sleep(HEAD_START_S)
        while not times_s or not greedy_task.done():
            began_s = time.monotonic()
            await asyncio.to_thread(_chat, url, short_request)
            times_s.append(time.monotonic() - began_s)
        greedy_task.result()
    median_s = statistics.median(times_s)
    return f"median {median_s:.2f} s, worst {max(times_s):.2f} s of {len(times_s)}"


def _chat(url: str, body: Body) -> None:
    # This is plain HTTP. With `verify`, httpx would still load the certificates for each request.
    httpx.post(url + CHAT, json=body, timeout=120, verify=False).raise_for_status()


async def burst(url: str) -> str:
    """Sends many requests at once, and describes how many got each status."""
    address = httpx.URL(url)
    body = json.dumps({"prompt": "Hello", "max_tokens": 1})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    async def ask() -> str:
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(request)
        answer = (await reader.read()).decode()
        writer.close()
        status = answer.removeprefix("HTTP/1.1 ")[:3]
        return f"{status} with Retry-After" if "retry-after" in answer else status

    statuses = await asyncio.gather(*(ask() for _ in range(BURST_REQUESTS)))
    return str(dict(Counter(statuses)))


def report(served: Served, name: str, scenario: Coroutine[None, None, str]) -> None:
    """Runs a scenario, and prints its result beside the peak memory that it caused."""
    peaks = {service: PeakMemory(served, service) for service in ("gateway", "router")}
    result = asyncio.run(scenario)
    memory = ", ".join(f"{service} {peak.mib()} MiB" for service, peak in peaks.items())
    served.settle()
    say(f"{name}: {result}; {memory}")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    open_files.raise_limit()
    with (
        redirect_stdout(io.StringIO()),  # The server's output is printed when it is stopped.
        Served(REAL_MODEL, command=WITH_USUAL_FILE_LIMIT) as served,
    ):
        for warm_up in (SHORT_CHAT, SHORT_CHOICE):
            _chat(served.url, warm_up)
        for greedy, short_request in SCENARIOS:
            report(served, greedy.__name__, latencies_beside(served.url, greedy, short_request))
        report(served, "burst", burst(served.url))


if __name__ == "__main__":
    main()

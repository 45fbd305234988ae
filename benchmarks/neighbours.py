"""What a greedy client costs another client's short requests, and what memory it takes.

It serves the real model with the default settings. Beside each greedy client, a second one sends
short requests one after another.
"""

import asyncio
import io
import json
import resource
import statistics
import sys
import time
from collections import Counter
from contextlib import redirect_stdout
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil

from support.processes import REAL_MODEL, Served

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "Tell me a long story about a lighthouse."}]
SHORT = {"messages": QUESTION, "max_tokens": 16, "ignore_eos": True}
SHORT_CHOICE = {"messages": QUESTION, "structured_outputs": {"choice": ["yes", "no"]}}
BESIDE_S = 15
BURST_REQUESTS = 5000
USUAL_FILE_LIMIT = ["prlimit", "--nofile=1024:", sys.executable, "-P", "-m", "kvrelay"]


async def hold_sockets(http, count, opening):
    address = urlsplit(str(http.base_url))
    writers = []
    try:
        for _ in range(count):
            _, writer = await asyncio.open_connection(address.hostname, address.port)
            writer.write(opening)
            writers.append(writer)
        await asyncio.sleep(BESIDE_S)
    finally:
        for writer in writers:
            writer.transport.abort()


async def nobody(http):
    await asyncio.sleep(BESIDE_S / 3)


async def silent_sockets(http):
    await hold_sockets(http, 1100, b"")


async def unfinished_bodies(http):
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 16000000\r\n\r\n"
    await hold_sockets(http, 60, head.encode() + b" " * 15_900_000)


async def many_long_choices(http):
    body = {"messages": QUESTION, "n": 128, "max_tokens": 4000, "ignore_eos": True}
    await _for_a_while(http.post(CHAT, json=body))


async def many_logprobs(http):
    body = {"messages": QUESTION, "n": 128, "max_tokens": 250, "ignore_eos": True}
    request = http.post(CHAT, json=body | {"logprobs": True, "top_logprobs": 20})
    (await request).raise_for_status()


async def huge_tokenize(http):
    for _ in range(3):
        await http.post("/tokenize", json={"prompt": "a b,c.d!" * 500_000})


async def many_bad_words(http):
    words = [f"{number:04}" * 256 for number in range(128)]
    body = {"messages": QUESTION, "n": 100, "max_tokens": 4000, "ignore_eos": True}
    await _for_a_while(http.post(CHAT, json=body | {"bad_words": words}))


async def slow_regexes(http):
    def ask(number):
        regex = r"\w*" * 5000 + str(number)
        return http.post(CHAT, json={"messages": QUESTION, "structured_outputs": {"regex": regex}})

    for reply in await asyncio.gather(*map(ask, range(4))):
        assert "to compile" in reply.text, reply.text


async def _for_a_while(request):
    task = asyncio.ensure_future(request)
    done, _ = await asyncio.wait([task], timeout=BESIDE_S)
    task.cancel()
    assert not done, task.result().text


# Each greedy client has the kind of short request that it could hold up.
GREEDY = [
    (nobody, SHORT),
    (silent_sockets, SHORT),
    (unfinished_bodies, SHORT),
    (many_long_choices, SHORT),
    (many_logprobs, SHORT),
    (huge_tokenize, SHORT),
    (many_bad_words, SHORT),
    (nobody, SHORT_CHOICE),
    (slow_regexes, SHORT_CHOICE),
]


class Memory:
    """The peak resident memory of one service, with its children's, since this was made."""

    def __init__(self, served, service):
        children = psutil.Process(served.process.popen.pid).children()
        (self._process,) = [child for child in children if service in child.cmdline()]
        Path(f"/proc/{self._process.pid}/clear_refs").write_text("5")

    def peak_mib(self):
        return sum(map(_peak_kib, [self._process, *self._process.children()])) >> 10


def _peak_kib(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) for line in lines if line.startswith("VmHWM")), 0)


async def beside(url, greedy, short):
    """Returns how long each short request took."""
    async with httpx.AsyncClient(base_url=url, timeout=600) as http:
        running = asyncio.create_task(greedy(http))
        await asyncio.sleep(0.5)
        times_s = []
        while not (running.done() and times_s):
            began_s = time.monotonic()
            await asyncio.to_thread(_ask, url, short)
            times_s.append(time.monotonic() - began_s)
        running.result()
    return times_s


def _ask(url, body):
    httpx.post(url + CHAT, json=body, timeout=120, verify=False).raise_for_status()


async def burst(url):
    """Returns how many requests got each status."""
    address = urlsplit(url)
    body = json.dumps({"prompt": "Hello", "max_tokens": 1})
    head = "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()

    async def ask():
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        writer.write(request)
        answer = (await reader.read()).decode()
        writer.close()
        status = answer[len("HTTP/1.1 ") :][:3]
        return f"{status} with Retry-After" if "retry-after" in answer else status

    return Counter(await asyncio.gather(*(ask() for _ in range(BURST_REQUESTS))))


def main():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with redirect_stdout(io.StringIO()), Served(REAL_MODEL, command=USUAL_FILE_LIMIT) as served:

        def report(name, work):
            memories = {service: Memory(served, service) for service in ("gateway", "router")}
            result = work()
            peaks = ", ".join(f"{key} {memory.peak_mib()} MiB" for key, memory in memories.items())
            served.settle()
            print(f"{name}: {result}; {peaks}", file=sys.stderr)

        def pace(greedy, short):
            times_s = asyncio.run(beside(served.url, greedy, short))
            median_s = statistics.median(times_s)
            return f"median {median_s:.2f} s, worst {max(times_s):.2f} s of {len(times_s)}"

        for body in (SHORT, SHORT_CHOICE):
            _ask(served.url, body)
        for greedy, short in GREEDY:
            report(greedy.__name__, lambda greedy=greedy, short=short: pace(greedy, short))
        report("burst", lambda: dict(asyncio.run(burst(served.url))))


if __name__ == "__main__":
    main()

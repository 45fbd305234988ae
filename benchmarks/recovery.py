"""Measures how long a stream pauses when its decode worker or its router fails.

All timeouts have their defaults.
"""

import argparse
import io
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

import httpx

from benchmarks.command import say
from support import saboteur
from support.faults import busy, router_info, sampled, signalled
from support.front import Front, eventually
from support.metrics import Scrape
from support.processes import Services, free_port
from support.tiny import save_model

WORKER_FAULTS = {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP, "hung step": saboteur.HANG}
ROUTER_FAULTS = {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP}
ROLES = ("prefill", "decode", "decode")
REPEATS = 2


def wait_for_all_workers(front: Front) -> None:
    def all_are_back() -> bool:
        healthy = [worker for worker in front.ready(None) if not worker["problem"]]
        return len(healthy) == len(ROLES)

    eventually(all_are_back)


def worker_pause_s(front: Front, signum: int) -> float:
    """Sends a signal to a stream's decode worker, and returns the longest gap that follows."""
    wait_for_all_workers(front)
    migrations_before = front.counts()["migrations"]
    stream = front.stream(**sampled(seed=0))
    next(stream)
    victim = busy(front, "decode")
    began_s = time.monotonic()
    with signalled(victim, signum):
        pause_s = longest_gap_s(stream, began_s)
    assert front.counts()["migrations"] == migrations_before + 1
    return pause_s


def router_pause_s(services: Services, signum: int) -> float:
    """Sends a signal to an HTTP stream's router, and returns the longest gap that follows."""
    routers = [services.start("router", "--grpc-port=0") for _ in range(2)]
    router_flags = [f"--router={router.address}" for router in routers]
    gateway = services.start("gateway", "--port=0", *router_flags, redis=False)
    body = sampled(seed=0) | {"stream": True, "ignore_eos": True, "return_token_ids": True}
    url = f"http://{gateway.address}/v1/completions"
    with httpx.stream("POST", url, json=body, timeout=120) as response:
        events = filter(None, response.raise_for_status().iter_lines())
        next(events)
        (victim,) = [router for router in routers if router_info(router.address).requests.open]
        began_s = time.monotonic()
        victim.popen.send_signal(signum)
        pause_s = longest_gap_s(events, began_s)
    victim.popen.kill()
    assert Scrape(httpx.get(f"http://{gateway.address}/metrics").text).total("resumes_total") == 1
    for process in (gateway, *routers):
        process.popen.terminate()
        process.popen.wait()
    return pause_s


def longest_gap_s(stream: Iterator[object], began_s: float) -> float:
    arrivals_s = [began_s, *(time.monotonic() for _ in stream)]
    return max(later - earlier for earlier, later in pairwise(arrivals_s))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        redirect_stdout(io.StringIO()),  # Each service's output is printed when it is stopped.
        Services() as services,
    ):
        model = save_model(Path(folder), "llama")
        commands = [
            [role, model, "--kv-cache-tokens=1024", f"--grpc-port={free_port()}"] for role in ROLES
        ]
        services.start_workers(*commands, program=saboteur.SABOTEUR)
        front = services.start_front()
        for name, signum in WORKER_FAULTS.items():
            pauses = [f"{worker_pause_s(front, signum):.3f}" for _ in range(REPEATS)]
            say(f"worker {name}: {', '.join(pauses)} s")
        wait_for_all_workers(front)
        for name, signum in ROUTER_FAULTS.items():
            pauses = [f"{router_pause_s(services, signum):.3f}" for _ in range(REPEATS)]
            say(f"router {name}: {', '.join(pauses)} s")


if __name__ == "__main__":
    main()

"""Measures how long a stream pauses when its decode worker fails, with the default timeouts."""

import argparse
import io
import signal
import tempfile
import time
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

from benchmarks.command import say
from support import saboteur
from support.faults import busy, sampled, signalled
from support.front import Front, eventually
from support.processes import Services, free_port
from support.tiny import save_model

FAULTS = {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP, "hung step": saboteur.HANG}
ROLES = ("prefill", "decode", "decode")
REPEATS = 2


def longest_pause_s(front: Front, signum: int) -> float:
    """Sends a signal to a stream's decode worker, and returns the longest gap that follows."""

    def all_workers_are_back() -> bool:
        healthy = [worker for worker in front.ready(None) if not worker["problem"]]
        return len(healthy) == len(ROLES)

    eventually(all_workers_are_back)
    migrations_before = front.counts()["migrations"]
    stream = front.stream(**sampled(seed=0))
    next(stream)
    victim = busy(front, "decode")
    arrivals_s = [time.monotonic()]
    with signalled(victim, signum):
        for _ in stream:
            arrivals_s.append(time.monotonic())
    assert front.counts()["migrations"] == migrations_before + 1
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
        for name, signum in FAULTS.items():
            pauses = [f"{longest_pause_s(front, signum):.3f}" for _ in range(REPEATS)]
            say(f"{name}: {', '.join(pauses)} s")


if __name__ == "__main__":
    main()

"""How long a stream pauses when its decode worker fails, with the default timeouts."""

import io
import signal
import sys
import tempfile
import time
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path

from support import saboteur
from support.faults import busy, sampled, signalled
from support.front import eventually
from support.processes import Services, free_port
from support.tiny import save_model

FAULTS = {"killed": signal.SIGKILL, "stopped": signal.SIGSTOP, "hung step": saboteur.HANG}


def pause_s(front, signum):
    eventually(lambda: sum(not worker["problem"] for worker in front.ready(None)) == 3)
    before, stream = front.counts()["migrations"], front.stream(**sampled(0))
    next(stream)
    victim, times_s = busy(front, "decode"), [time.monotonic()]
    with signalled(victim, signum):
        times_s += [time.monotonic() for _ in stream]
    assert front.counts()["migrations"] == before + 1
    return max(b - a for a, b in pairwise(times_s))


def main():
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), Services() as up:
        flags = [save_model(Path(folder), "llama"), "--kv-cache-tokens=1024"]
        roles = ("prefill", "decode", "decode")
        commands = ([role, *flags, f"--grpc-port={free_port()}"] for role in roles)
        up.start_workers(*commands, program=saboteur.SABOTEUR)
        front = up.start_front()
        for name, signum in FAULTS.items():
            pauses = ", ".join(f"{pause_s(front, signum):.3f}" for _ in range(2))
            print(f"{name}: {pauses} s", file=sys.stderr)


if __name__ == "__main__":
    main()

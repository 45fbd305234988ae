"""A cluster to break, and streams to break it under."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from support.front import Reply, eventually
from support.processes import Services, free_port
from support.saboteur import SABOTEUR
from support.tiny import random_ids

HANG_TIMEOUT_S = 2
_WORKER = ["--kv-cache-tokens=1024", "--max-num-batched-tokens=32", "--shutdown-timeout=0.1"]


def sampled(seed, length=50, **changes):
    """A request whose every token depends on its seed, its penalties and all that came before."""
    return {
        "prompt": random_ids(length, seed),
        "max_tokens": 100,
        "temperature": 1.2,
        "top_k": 40,
        "seed": seed,
        "presence_penalty": 0.4,
        "frequency_penalty": 0.3,
        "repetition_penalty": 1.2,
    } | changes


class Fragile(Services):
    """Workers that come back on their ports whenever they end, behind one router."""

    def __init__(self, model, roles, *, decode_flags=(), env=None):
        super().__init__(env)
        self._size = len(roles)
        self.hang = f"--hang-timeout={HANG_TIMEOUT_S}"
        try:
            commands = [
                [role, model, *_WORKER, self.hang, f"--grpc-port={free_port()}"]
                + (list(decode_flags) if role == "decode" else [])
                for role in roles
            ]
            self.workers = self.start_workers(*commands, program=SABOTEUR)
            self.front = self.start_front("--disaggregate=always", self.hang)
        except BaseException:
            self.close()
            raise

    @property
    def output(self):
        return "".join(worker.output for worker in self.workers)

    def whole(self):
        """Waits until every worker is back, and holds no page for anything."""
        eventually(lambda: sum(not w["problem"] for w in self.front.ready(None)) == self._size)
        self.front.settle()
        return self.front


@contextmanager
def signalled(worker, signum):
    """Leaves the worker running, if it was only stopped."""
    os.kill(worker["pid"], signum)
    try:
        yield
    finally:
        with suppress(ProcessLookupError):
            os.kill(worker["pid"], signal.SIGCONT)


@contextmanager
def mid_stream(front, requests, tokens=5):
    """Enters once each request has had a few tokens. Gives a function that awaits the replies."""
    received = [[] for _ in requests]

    def read(request, pieces):
        for piece in front.stream(**request):
            pieces.append(piece)
        return Reply.of(pieces)

    with ThreadPoolExecutor(len(requests)) as pool:
        replies = list(map(pool.submit, [read] * len(requests), requests, received))
        eventually(lambda: all(sum(len(p.token_ids) for p in got) >= tokens for got in received))
        yield lambda: [reply.result() for reply in replies]


def busy(front, role):
    return eventually(lambda: next((w for w in front.ready(role) if w["running"]), None))

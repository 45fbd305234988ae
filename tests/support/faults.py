"""A cluster to break, and streams to break it under."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from support.forks import forked
from support.front import Reply, eventually
from support.processes import Services, free_port
from support.saboteur import SABOTEUR
from support.tiny import random_ids

HANG_TIMEOUT_S = 2
_WORKER = ["--kv-cache-tokens=1024", "--max-num-batched-tokens=32", "--shutdown-timeout=0.1"]


def sampled(seed, length=50, **changes):
    """Returns a request whose every token depends on its seed, its penalties and earlier tokens."""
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
        super().__init__(env, launch=forked)
        self._worker_count = len(roles)
        self.hang_flag = f"--hang-timeout={HANG_TIMEOUT_S}"

        def command(role):
            port_flag = f"--grpc-port={free_port()}"
            own_flags = decode_flags if role == "decode" else ()
            return [role, model, *_WORKER, self.hang_flag, port_flag, *own_flags]

        try:
            self.workers = self.start_workers(*map(command, roles), program=SABOTEUR)
            self.front = self.start_front("--disaggregate=always", self.hang_flag)
        except BaseException:
            self.close()
            raise

    @property
    def output(self):
        return "".join(worker.output for worker in self.workers)

    def recovered(self):
        """Waits until every worker is back and holds no page, and returns the cluster's client."""

        def all_are_back():
            healthy = [worker for worker in self.front.ready(None) if not worker["problem"]]
            return len(healthy) == self._worker_count

        eventually(all_are_back)
        self.front.settle()
        return self.front


@contextmanager
def signalled(worker, signum):
    """Sends the worker a signal, and lets it continue afterwards if it was only stopped."""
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

    def read(request, responses):
        for response in front.stream(**request):
            responses.append(response)
        return Reply.of(responses)

    def has_begun(responses):
        return sum(len(response.token_ids) for response in responses) >= tokens

    with ThreadPoolExecutor(len(requests)) as pool:
        replies = [pool.submit(read, *pair) for pair in zip(requests, received, strict=True)]
        eventually(lambda: all(map(has_begun, received)))
        yield lambda: [reply.result() for reply in replies]


def busy(front, role):
    """Waits until a worker of this role runs a request, and returns that worker."""
    running = eventually(lambda: [worker for worker in front.ready(role) if worker["running"]])
    return running[0]

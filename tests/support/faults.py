"""A cluster to break, and streams to break it under."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import grpc

from kvrelay.proto.v1.inference_pb2 import GetClusterInfoRequest
from kvrelay.proto.v1.inference_pb2_grpc import InferenceStub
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


@contextmanager
def held_http_stream(front, hold):
    """Enters while a support.holding.Hold holds a stream, which must end as an undisturbed one."""
    body = {"prompt": [5] * 8, "max_tokens": 40, "ignore_eos": True, "seed": 1}
    body["return_token_ids"] = True
    (expected,) = front.http.post("/v1/completions", json=body).json()["choices"]
    with ExitStack() as stack:
        with hold.at(tokens=10) as held_count:
            request = front.http.stream("POST", "/v1/completions", json=body | {"stream": True})
            events = filter(None, stack.enter_context(request).iter_lines())
            first_event = next(events)
            eventually(held_count)
        yield
        *chunks, last = [event.removeprefix("data: ") for event in (first_event, *events)]
    assert last == "[DONE]"
    assert [chunk for chunk in chunks if "error" in json.loads(chunk)] == []
    choices = [json.loads(chunk)["choices"][0] for chunk in chunks]
    assert [token for choice in choices for token in choice["token_ids"]] == expected["token_ids"]
    assert "".join(choice["text"] for choice in choices) == expected["text"]


def router_info(router_address, key=""):
    """Returns one router's ClusterInfo. Through a gateway, it is not known which router answers."""
    metadata = [("authorization", f"Bearer {key}")] if key else []
    with grpc.insecure_channel(router_address) as channel:
        get_info = InferenceStub(channel).GetClusterInfo
        return get_info(GetClusterInfoRequest(), metadata=metadata, timeout=30)


def busy(front, role):
    """Waits until a worker of this role runs a request, and returns that worker."""
    running = eventually(lambda: [worker for worker in front.ready(role) if worker["running"]])
    return running[0]

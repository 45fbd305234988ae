"""Talks to a running cluster, and waits for it."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from kvrelay.client import Client
from kvrelay.proto.v1.inference_pb2 import TokenLogprobs


def eventually(condition, timeout_s=60):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result


@dataclass(frozen=True)
class Reply:
    ids: list
    text: str
    logprobs: list  # serialized, so that equal means equal in every bit
    finish: int
    cached_tokens: int = field(compare=False)

    @property
    def sampled_logprobs(self):
        return [TokenLogprobs.FromString(entry).sampled.logprob for entry in self.logprobs]

    @classmethod
    def of(cls, pieces):
        pieces = list(pieces)
        ids = [token for piece in pieces for token in piece.token_ids]
        assert pieces[-1].usage.completion_tokens == len(ids)
        return cls(
            ids,
            "".join(piece.text for piece in pieces),
            [entry.SerializeToString() for piece in pieces for entry in piece.logprobs],
            pieces[-1].finish_reason,
            pieces[-1].usage.cached_tokens,
        )


class Front:
    """A cluster as its clients see it."""

    def __init__(self, grpc_address, url, key=""):
        self.grpc_address, self.url = grpc_address, url
        self.client = Client(grpc_address, api_key=key)
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, timeout=120, headers=headers)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()
        self.http.close()

    def stream(self, prompt, **options):
        defaults = {"temperature": 0, "logprobs": 3, "ignore_eos": True, "max_tokens": 12}
        return self.client.generate(prompt, timeout_s=120, **defaults | options)

    def generate(self, prompt, **options):
        return Reply.of(self.stream(prompt, **options))

    def generate_together(self, requests):
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(lambda request: self.generate(**request), requests))

    def cluster(self):
        return self.http.get("/cluster").raise_for_status().json()

    def counts(self):
        return self.cluster()["requests"]

    def workers(self, role=None):
        return [w for w in self.cluster()["workers"] if role in (None, w["role"])]

    def ready(self, role):
        return [worker for worker in self.workers(role) if worker["state"] == "ready"]

    def worker(self, role):
        (worker,) = self.ready(role)
        return worker

    def settle(self):
        """Waits until no worker holds a page for anything."""

        def idle(worker):
            blocks = worker["blocks"]
            assert sum(blocks.values()) == 2 * blocks["total"]
            busy = worker["running"] or worker["waiting"]
            return not (busy or blocks["used"] or blocks["quarantined"])

        eventually(lambda: (ready := self.ready(None)) and all(map(idle, ready)))

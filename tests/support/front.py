"""Talks to a running cluster, and waits for it."""

import functools
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import httpx

from kvrelay.client import Client
from kvrelay.proto.v1.inference_pb2 import TokenLogprobs

_SHORTEST_PAUSE_S = 0.01
_LONGEST_PAUSE_S = 0.1


@functools.cache
def _trust():
    """Each client would otherwise read all the system's certificates again."""
    return httpx.create_ssl_context()


def eventually(condition, timeout_s=60):
    """Waits until `condition` returns a true value, and returns that value."""
    began_s = time.monotonic()
    while not (result := condition()):
        waited_s = time.monotonic() - began_s
        assert waited_s < timeout_s, "the condition never held"
        # A long wait asks less often, because each question costs the cluster some CPU time.
        time.sleep(min(_SHORTEST_PAUSE_S + waited_s / 20, _LONGEST_PAUSE_S))
    return result


@dataclass(frozen=True)
class Reply:
    """A whole reply, put together from the messages of its stream."""

    ids: list
    text: str
    logprobs: list  # They are serialized, so that equal means equal in every bit.
    finish: int
    cached_tokens: int = field(compare=False)

    @property
    def sampled_logprobs(self):
        return [TokenLogprobs.FromString(entry).sampled.logprob for entry in self.logprobs]

    @classmethod
    def of(cls, responses):
        responses = list(responses)
        ids = [token for response in responses for token in response.token_ids]
        logprobs = [entry for response in responses for entry in response.logprobs]
        last = responses[-1]
        assert last.usage.completion_tokens == len(ids)
        return cls(
            ids=ids,
            text="".join(response.text for response in responses),
            logprobs=[entry.SerializeToString() for entry in logprobs],
            finish=last.finish_reason,
            cached_tokens=last.usage.cached_tokens,
        )


class Front:
    """A cluster as its clients see it."""

    def __init__(self, grpc_address, url, key=""):
        self.grpc_address = grpc_address
        self.url = url
        self.client = Client(grpc_address, api_key=key)
        headers = {"authorization": f"Bearer {key}"} if key else {}
        self.http = httpx.Client(base_url=url, timeout=120, headers=headers, verify=_trust())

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
        return [worker for worker in self.cluster()["workers"] if role in (None, worker["role"])]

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

        def all_idle():
            workers = self.ready(None)
            return workers and all(map(idle, workers))

        eventually(all_idle)

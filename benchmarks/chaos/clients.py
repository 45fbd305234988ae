"""The load. Each reply is compared with the one that the undisturbed cluster gave."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice, product
from typing import Any, NamedTuple

import grpc
import httpx

from benchmarks.chaos.cluster import Cluster
from benchmarks.chaos.questions import MODEL_NAME, make_questions, without_varying_fields
from benchmarks.command import say
from support.faults import sampled
from support.front import Reply
from support.questions import ClientCall, HttpCall
from support.tiny import random_ids

RIGHT = "right replies"
WRONG = "WRONG replies"
FAILED = "FAILED requests"

_ASKED_TOGETHER = 20
_CONVERSATIONS = 12
_TURNS = 4

Request = dict[str, Any]


class Asking(NamedTuple):
    """One way to ask one question."""

    question_index: int
    protocol: str
    stream: bool


class Clients:
    """Sends prompts of tokens, conversations, questions in every protocol, and bursts."""

    def __init__(
        self, cluster: Cluster, rng: random.Random, events: Counter[str], ended: threading.Event
    ) -> None:
        self.cluster = cluster
        self.front = cluster.front
        self.events = events
        self.ended = ended
        self.burst_lock = threading.Lock()
        self.releases_seen: set[str] = set()
        self._causes_told: set[str] = set()

        self.requests = [
            sampled(seed, length=rng.randint(1, 700), max_tokens=rng.randint(1, 250))
            for seed in range(60)
        ]
        self.expected = self.front.generate_together(self.requests)
        self.small_requests = [sampled(seed, length=3, max_tokens=2) for seed in range(20)]
        self.small_expected = self.front.generate_together(self.small_requests)

        self.conversations = self._make_conversations(rng)

        self.questions = make_questions(cluster.model, rng)
        askings = [
            Asking(index, protocol, stream)
            for index, question in enumerate(self.questions)
            for protocol, stream in [*product(question.protocols, (True, False)), ("grpc", True)]
        ]
        with ThreadPoolExecutor(_ASKED_TOGETHER) as pool:
            self.answers = dict(zip(askings, pool.map(self._answer, askings), strict=True))

    def _make_conversations(self, rng: random.Random) -> list[list[tuple[Request, Reply]]]:
        """Each turn's prompt begins with the last turn's prompt and reply."""
        conversations: list[list[tuple[Request, Reply]]] = [[] for _ in range(_CONVERSATIONS)]
        histories: list[list[int]] = [[] for _ in conversations]
        for turn in range(_TURNS):
            requests = []
            for history in histories:
                seed = rng.randrange(1_000_000)
                prompt = history + random_ids(rng.randint(20, 130), seed)
                requests.append(sampled(seed, prompt=prompt, max_tokens=rng.randint(20, 100)))
            # With a salt of its own for each turn, no expected reply comes from a cache.
            salt = {"cache_salt": f"turn {turn}"}
            replies = self.front.generate_together([request | salt for request in requests])
            turns = list(zip(requests, replies, strict=True))
            histories = [request["prompt"] + reply.ids for request, reply in turns]
            for conversation, latest in zip(conversations, turns, strict=True):
                conversation.append(latest)
        return conversations

    def keep_sending(self, rng: random.Random) -> None:
        """Acts as one client until the run ends."""
        while not self.ended.wait(rng.random() / 4):
            try:
                (send,) = rng.choices([self._send_tokens, self._ask, self._converse], [3, 3, 1])
                send(rng)
            except (grpc.RpcError, httpx.HTTPError) as error:
                self.events[FAILED] += 1
                body = error.response.text if isinstance(error, httpx.HTTPStatusError) else ""
                self._tell_of_failure(f"{error} {body}")

    def _tell_of_failure(self, cause: str) -> None:
        """One cause may fail a whole burst, so each is printed once."""
        if cause not in self._causes_told:
            self._causes_told.add(cause)
            say(f"{time.strftime('%X')} A request failed. {cause}")

    def _ask(self, rng: random.Random) -> None:
        asking, expected = rng.choice(list(self.answers.items()))
        answer = self._answer(asking, cache_salt=str(rng.randrange(4)))
        self._count_reply(f"{asking} got\n{answer}\nnot\n{expected}", is_right=answer == expected)
        self.events[f"questions: {asking.protocol}"] += 1

    def _answer(self, asking: Asking, cache_salt: str = "") -> Any:
        question = self.questions[asking.question_index]
        fields = {"model": MODEL_NAME, "cache_salt": cache_salt}
        if asking.protocol == "grpc":
            call = ClientCall(self.front.client, question, timeout_s=120, **fields)
        else:
            http = self.front.http
            call = HttpCall(http, question, asking.protocol, stream=asking.stream, **fields)
        return without_varying_fields(call.run())

    def _send_tokens(self, rng: random.Random) -> None:
        index = rng.randrange(len(self.requests))
        request = self.requests[index] | {"cache_salt": str(rng.randrange(4))}
        expected = self.expected[index]
        (kind,) = rng.choices(["disconnect", "chat", "http", "grpc"], weights=[10, 5, 25, 60])
        if kind == "disconnect":
            self._disconnect(request, rng)
        elif kind == "chat":
            self._chat(rng)
        else:
            if kind == "http":
                is_right = self._ids_over_http(request) == expected.ids
            else:
                is_right = self.front.generate(**request) == expected
            self._count_reply(f"Request {index} over {kind}", is_right=is_right)
            self.events["tokens"] += len(expected.ids)

    def _converse(self, rng: random.Random) -> None:
        """A new salt makes a new conversation, and an old one brings back an evicted history."""
        index = rng.randrange(len(self.conversations))
        salt = rng.choice(["returning", str(rng.random())])
        for turn, (request, expected) in enumerate(self.conversations[index]):
            reply = self.front.generate(**request, cache_salt=salt)
            self._count_reply(f"Turn {turn} of conversation {index}", is_right=reply == expected)
            self.events["turns"] += 1
            self.events["tokens"] += len(expected.ids)
            if self.ended.wait(rng.random()):
                return

    def _disconnect(self, request: Request, rng: random.Random) -> None:
        """Drops a stream after a random time or a random number of tokens, whichever is first."""
        with suppress(grpc.RpcError):
            stream = self.front.client.generate(**request, timeout_s=rng.random() / 4)
            list(islice(stream, rng.randrange(1, 20)))
            stream.close()
        self.events["fault: disconnect"] += 1

    def _chat(self, rng: random.Random) -> None:
        """Checks that a reply's model name and chat template come from the same release."""
        names = [f"release-{worker.release}" for worker in self.cluster.by_role["decode"]]
        name = rng.choice([None, *names])
        body = {"model": name, "messages": [{"role": "user", "content": ""}], "max_tokens": 3}
        response = self.front.http.post("/v1/chat/completions", json=body)
        if name and response.status_code == 404:  # Its only worker is down or not yet up.
            self.events["names that were not served"] += 1
            return
        reply = response.raise_for_status().json()
        is_right = reply["model"] == f"release-{reply['usage']['prompt_tokens']}"
        self._count_reply(f"An empty chat, with {reply}", is_right=is_right)
        self.releases_seen.add(reply["model"])

    def _count_reply(self, description: str, *, is_right: bool) -> None:
        self.events[RIGHT if is_right else WRONG] += 1
        if not is_right:
            say(f"{time.strftime('%X')} A reply was wrong. {description}")

    def _ids_over_http(self, request: Request) -> list[int]:
        body = request | {"ignore_eos": True, "return_token_ids": True}
        response = self.front.http.post("/v1/completions", json=body).raise_for_status()
        return list(response.json()["choices"][0]["token_ids"])

    def keep_bursting(self, rng: random.Random, size: int) -> None:
        while not self.ended.wait(rng.uniform(20, 60)):
            self.burst(size)

    def burst(self, size: int) -> None:
        """Sends many requests at once. Each must get its right reply, or 429 with Retry-After."""

        async def send_all() -> list[str]:
            return await asyncio.gather(*map(self._send_in_burst, range(size)))

        with self.burst_lock:
            self.events.update(asyncio.run(send_all()))
        self.events["fault: burst"] += 1

    async def _send_in_burst(self, number: int) -> str:
        """Sends one request on a connection of its own, and returns the event to count."""
        index = number % len(self.small_requests)
        fields = {"model": MODEL_NAME, "ignore_eos": True, "return_token_ids": True}
        body = json.dumps(self.small_requests[index] | fields)
        url = httpx.URL(self.front.url)
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(
            f"POST /v1/completions HTTP/1.1\r\nHost: {url.host}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
            f"{body}".encode()
        )
        head, _, answer = (await reader.read()).decode().partition("\r\n\r\n")
        writer.close()

        if head.startswith("HTTP/1.1 429") and "retry-after" in head.lower():
            return "refused in a burst"
        if not head.startswith("HTTP/1.1 200"):
            self._tell_of_failure(f"In a burst: {head.splitlines()[:1]} {answer}")
            return FAILED
        ids = json.loads(answer)["choices"][0]["token_ids"]
        return "right in a burst" if ids == self.small_expected[index].ids else WRONG

    def every_worker_hands_off(self, cache_salt: str) -> bool:
        """Returns whether a wave of uncached prompts passes through every worker, with no retry."""
        transfers_before = {worker["id"]: worker["transfer"] for worker in self.front.workers()}
        retries_before = self.cluster.counts()["prefill_retries"]
        changes = {"cache_salt": cache_salt, "max_tokens": 1}
        self.front.generate_together([request | changes for request in self.requests[:24]])
        all_took_part = all(
            worker["transfer"] != transfers_before.get(worker["id"])
            for worker in self.front.workers()
        )
        return all_took_part and self.cluster.counts()["prefill_retries"] == retries_before

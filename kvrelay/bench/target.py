"""The server under test, reached through OpenAI's API alone."""

import json
import random
import time
from typing import Any

import httpx

from kvrelay.bench import events
from kvrelay.bench.workloads import TOKEN_IDS, Timing
from kvrelay.errors import StartError

_MAX_QUOTED_CHARS = 300  # of an error's body


class Target:
    """Sends completions to one model of a server, and times their tokens."""

    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self.model = model
        self._client = client

    @classmethod
    async def find(cls, client: httpx.AsyncClient, model: str | None) -> "Target":
        """Returns the target for `model`, or else for the first model that the server lists."""
        if model is None:
            response = await client.get("/v1/models")
            try:
                model = str(response.json()["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise _bad_answer(response) from None
        return cls(client, model)

    async def send(self, input_tokens: int, output_tokens: int) -> Timing:
        """Completes a random prompt. It is unseeded, so no run hits an earlier run's cache."""
        return await self.complete(random.choices(TOKEN_IDS, k=input_tokens), output_tokens)

    async def complete(
        self,
        prompt: list[int] | str,
        output_tokens: int,
        arrivals_s: list[float] | None = None,
        **sampling: float,
    ) -> Timing:
        """Streams a completion of exactly `output_tokens` tokens.

        Each chunk's time is added to `arrivals_s` as it comes, for a caller that watches the reply.
        """
        body = {
            "model": self.model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
            **sampling,
        }
        arrivals_s = [] if arrivals_s is None else arrivals_s
        texts: list[str] = []
        usage: dict[str, Any] = {}

        def on_event(data: bytes) -> None:
            event = {} if data == b"[DONE]" else json.loads(data.decode())
            if "error" in event:
                raise StartError(f"The server failed in mid-stream: {event['error']}")
            if event.get("choices"):
                arrivals_s.append(time.perf_counter())
                texts.append(event["choices"][0].get("text") or "")
            usage.update(event.get("usage") or {})

        request = self._client.build_request("POST", "/v1/completions", json=body)
        sent_s = time.perf_counter()
        try:
            response = await events.post(request, on_event)
        except (OSError, ValueError) as error:
            raise no_answer(str(self._client.base_url), error) from None
        if response.status_code != httpx.codes.OK:
            raise _bad_answer(response)
        received_tokens = usage.get("completion_tokens", len(arrivals_s))
        if received_tokens != output_tokens:
            raise StartError(
                f"The server sent {received_tokens} tokens where {output_tokens} were asked for. "
                "The workloads need it to stream, and to honour ignore_eos."
            )
        prompt_details = usage.get("prompt_tokens_details") or {}
        return Timing(
            sent_s=sent_s,
            arrivals_s=tuple(arrivals_s[:output_tokens]),
            output_tokens=output_tokens,
            cached_tokens=prompt_details.get("cached_tokens"),
            text="".join(texts),
        )

    async def kv_bytes_received(self) -> int | None:
        """Returns the KV bytes that workers have received, or None if this is not kvrelay."""
        try:
            workers = (await self._client.get("/cluster")).json()["workers"]
            return sum(worker["transfer"]["bytes_received"] for worker in workers)
        except (ValueError, LookupError, TypeError):
            return None


def no_answer(url: str, error: Exception) -> StartError:
    return StartError(f"No answer from {url}: {str(error) or type(error).__name__}")


def _bad_answer(response: httpx.Response) -> StartError:
    body = response.text[:_MAX_QUOTED_CHARS]
    return StartError(f"{response.url} answered {response.status_code}: {body}")

"""The server under test, reached through OpenAI's API alone."""

import json
import random
import time

import httpx

from kvrelay.bench.workloads import Timing
from kvrelay.errors import StartError

# Above the special tokens and within the vocabulary of every common model.
_TOKEN_IDS = range(1000, 30_000)


class Target:
    def __init__(self, client: httpx.AsyncClient, model: str) -> None:
        self.model = model
        self._client = client

    @classmethod
    async def find(cls, client: httpx.AsyncClient, model: str | None) -> "Target":
        if model is None:
            response = await client.get("/v1/models")
            try:
                model = str(response.json()["data"][0]["id"])
            except (ValueError, LookupError, TypeError):
                raise _refusal(response) from None
        return cls(client, model)

    async def send(self, input_tokens: int, output_tokens: int) -> Timing:
        """Prompts are unseeded, so that no run finds an earlier one's in the prefix cache."""
        body = {
            "model": self.model,
            "prompt": random.choices(_TOKEN_IDS, k=input_tokens),
            "max_tokens": output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        sent_s, arrivals_s, counted = time.perf_counter(), [], None
        async with self._client.stream("POST", "/v1/completions", json=body) as response:
            if response.is_error:
                await response.aread()
                raise _refusal(response)
            async for line in response.aiter_lines():
                if not line.startswith("data:") or line.endswith("[DONE]"):
                    continue
                event = json.loads(line.removeprefix("data:"))
                if "error" in event:
                    raise StartError(f"The server failed in mid-stream: {event['error']}")
                if event.get("choices"):
                    arrivals_s.append(time.perf_counter())
                counted = (event.get("usage") or {}).get("completion_tokens", counted)
        if (counted := len(arrivals_s) if counted is None else counted) != output_tokens:
            raise StartError(
                f"The server sent {counted} tokens where {output_tokens} were asked for. "
                "The workloads need it to stream, and to honour ignore_eos."
            )
        return Timing(sent_s, tuple(arrivals_s[:output_tokens]), output_tokens)

    async def kv_bytes_received(self) -> int | None:
        """None unless the server is kvrelay."""
        try:
            workers = (await self._client.get("/cluster")).json()["workers"]
            return sum(worker["transfer"]["bytes_received"] for worker in workers)
        except (ValueError, LookupError, TypeError):
            return None


def _refusal(response: httpx.Response) -> StartError:
    return StartError(f"{response.url} answered {response.status_code}: {response.text[:300]}")

"""A real engine with real tiers, in the test's own process."""

import asyncio
from collections import deque

from kvrelay.config.api import TextOptions
from kvrelay.config.engine import EngineOptions
from kvrelay.engine.request import Request, Sampling
from kvrelay.services.runtime.lifecycle import Reporter
from kvrelay.services.worker.load import load_engine
from kvrelay.services.worker.ranks.executor import Executor
from kvrelay.services.worker.tiering import TierComponent

SMALL_POOLS = {"kv_cache_tokens": 512, "max_model_len": 500, "max_num_seqs": 3}
_TIMEOUT_S = 60


class TieredEngine:
    """Stands in for the worker around an engine. Each call waits until all copies have ended."""

    def __init__(self, folder, **flags):
        options = EngineOptions(**{"device": "cpu"} | SMALL_POOLS | flags)
        reporter = Reporter()
        self.engine = load_engine(
            "decode", str(folder), options, TextOptions(), reporter, Executor(reporter)
        )
        self.scheduler = self.engine.scheduler
        self._woken = asyncio.Event()
        self._component = TierComponent(self)
        self.tiers = self._component.tiers
        self._num_requests = 0

    def wake(self):
        self._component.advance_handoffs()
        self._woken.set()

    async def generate(self, *prompts, max_tokens=1, is_sent=False, cache_salt=""):
        """Returns each reply, as its tokens with their logprobs, and all their cached tokens."""
        sampling = Sampling(max_tokens, seed=7, temperature=1, logprobs=2)
        replies = {}
        for prompt in prompts:
            self._num_requests += 1
            request = Request(f"r{self._num_requests}", tuple(prompt), sampling, cache_salt)
            self.scheduler.enqueue(self.scheduler.new_sequence(request, is_sent=is_sent))
            replies[request.id] = []

        cached_tokens = 0
        async with asyncio.timeout(_TIMEOUT_S):
            async for output in self._outputs():
                replies[output.request_id].append(output.token)
                cached_tokens += output.cached_tokens if output.finish else 0
        return list(replies.values()), cached_tokens

    async def _outputs(self):
        scheduler = self.scheduler
        runner = self.engine.runner
        in_flight = deque()
        while self._is_busy():
            while len(in_flight) < runner.max_steps_in_flight and (batch := scheduler.schedule()):
                in_flight.append((batch, runner.submit(batch)))
            if in_flight:
                batch, results = in_flight.popleft()
                outputs = scheduler.complete(batch, await asyncio.wrap_future(results))
                self._component.advance_handoffs()
                for output in outputs.detailed:
                    yield output
            else:
                self._woken.clear()
                await self._woken.wait()

    def _is_busy(self):
        scheduler = self.scheduler
        has_requests = scheduler.waiting or scheduler.loading or scheduler.running
        holds_pages = scheduler.cache.counts().used
        return has_requests or holds_pages or self._component.has_unfinished_work()

    def empty_pools(self):
        for pool in self.scheduler.cache.pools:
            for block_hash in list(pool.block_hashes()):
                pool.unpublish(block_hash)

"""Drives a scheduler and a runner as a worker does, without the rest of a worker."""

from collections import deque

import numpy as np

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.scheduler import Scheduler


def steps(runner, program, requests, max_sequences=8, speculates=False):
    """Yields each step's batch and outputs as the step is collected."""
    settings = program.settings
    cache = KvCache(program.layout.groups, settings.pages, b"")
    scheduler = Scheduler(
        cache,
        max_sequences,
        settings.max_tokens,
        overlap_scheduling=runner.max_steps_in_flight > 1,
        speculates=speculates,
    )
    for request in requests:
        scheduler.add(request)
    in_flight = deque()
    while True:
        while len(in_flight) < runner.max_steps_in_flight and (batch := scheduler.schedule()):
            in_flight.append((batch, runner.submit(batch)))
        if not in_flight:
            assert not scheduler.waiting and not cache.counts().used
            return
        batch, results = in_flight.popleft()
        yield batch, scheduler.complete(batch, results.result())


def generate(runner, program, requests, speculates=False):
    """Returns each request's tokens, after its prompt logprobs if it has any, and all batches."""
    tokens = {request.id: [] for request in requests}
    batches = []
    for batch, outputs in steps(runner, program, requests, speculates=speculates):
        batches.append(batch)
        for output in outputs:
            tokens[output.request_id] += [*output.token.prompt, output.token]
    return tokens, batches


def assert_same_tokens(got, expected):
    def each(field, replies):
        return [getattr(token, field) for tokens in replies.values() for token in tokens]

    assert each("id", got) == each("id", expected), (got, expected)
    np.testing.assert_allclose(each("logprob", got), each("logprob", expected), atol=2e-4)

"""Drives a scheduler and a runner as a worker does, without the rest of a worker."""

from collections import deque

import numpy as np

from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.scheduler import Scheduler


def steps(runner, program, requests, max_sequences=8, lookup=None):
    """Yields each step's plan and outputs as the step is collected."""
    settings = program.settings
    cache = KvCache(program.layout.groups, settings.pages, b"")
    scheduler = Scheduler(
        cache,
        max_sequences,
        settings.max_tokens,
        overlap_scheduling=runner.depth > 1,
        lookup=lookup,
    )
    for request in requests:
        scheduler.add(request)
    in_flight = deque()
    while True:
        while len(in_flight) < runner.depth and (plan := scheduler.schedule()):
            in_flight.append((plan, runner.submit(plan)))
        if not in_flight:
            assert not scheduler.waiting and not cache.counts().used
            return
        plan, results = in_flight.popleft()
        yield plan, scheduler.complete(plan, results.result())


def generate(runner, program, requests, lookup=None):
    """Each request's tokens, with its prompt's first if they are scored, and all plans."""
    tokens, plans = {request.id: [] for request in requests}, []
    for plan, outputs in steps(runner, program, requests, lookup=lookup):
        plans.append(plan)
        for output in outputs:
            tokens[output.request_id] += [*output.token.prompt, output.token]
    return tokens, plans


def assert_same_tokens(got, expected):
    def each(field, replies):
        return [getattr(token, field) for tokens in replies.values() for token in tokens]

    assert each("id", got) == each("id", expected), (got, expected)
    np.testing.assert_allclose(each("logprob", got), each("logprob", expected), atol=2e-4)

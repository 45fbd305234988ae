"""The scheduler with two steps in flight. The simulator covers it under faults."""

from collections import deque

import pytest

from kvrelay.engine.batch import PLACEHOLDER, StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Request, Sampling, Token
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup, StateGroup

GROUPS = [KvGroup(1, 1, 1, page_tokens=2), StateGroup(1, 1, 1, page_tokens=2)]


def make():
    return Scheduler(KvCache(GROUPS, [20, 6], b""), 8, 64, overlap_scheduling=True)


def run(scheduler, prompt, sampling):
    """Each sampled token is its own position. Returns every step's tokens, and the outputs."""
    scheduler.add(Request("r", tuple(prompt), sampling))
    in_flight = deque()
    given = []
    outputs = []
    while True:
        while len(in_flight) < 2 and (batch := scheduler.schedule()):
            in_flight.append(batch)
            given += [scheduled.tokens for scheduled in batch]
        if not in_flight:
            assert scheduler.cache.counts().used == 0
            return given, outputs
        batch = in_flight.popleft()
        results = StepResults({each.request_id: [Token(each.end)] for each in batch})
        outputs += scheduler.complete(batch, results)


def test_a_step_is_scheduled_before_its_token_is_known_and_none_after_the_last():
    given, outputs = run(make(), [0], Sampling(4))
    assert given == [(0,), (PLACEHOLDER,), (PLACEHOLDER,), (PLACEHOLDER,)]
    assert [output.token.id for output in outputs] == [1, 2, 3, 4]


def test_a_request_with_penalties_waits_for_its_token():
    assert run(make(), [0], Sampling(3, presence_penalty=1.0))[0] == [(0,), (1,), (2,)]


@pytest.mark.parametrize("stop", [6, 7])
def test_the_step_beyond_a_stop_token_is_dropped_and_costs_the_next_turn_no_hit(stop):
    scheduler = make()
    given, outputs = run(scheduler, [0], Sampling(20, stop_token_ids=frozenset([stop])))
    assert len(given) == stop + 1
    assert [output.token.id for output in outputs] == list(range(1, stop + 1))
    assert scheduler.cache.pools[1].counts().cached == 1
    assert run(scheduler, range(12), Sampling(1))[1][0].cached_tokens == 6

"""The scheduler with two steps in flight. The simulator covers it under faults."""

from collections import deque

import pytest

from kvrelay.config.engine import EngineOptions
from kvrelay.engine.batch import StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Request, Sampling
from kvrelay.engine.scheduler import Scheduler
from kvrelay.graph.cache_specs import KvGroup, StateGroup
from kvrelay.kernels.step_arrays import PLACEHOLDER
from kvrelay.services.worker.load import with_room_for_a_prompt_chunk
from support.stepping import all_rows_give, each_output

KV = KvGroup(1, 1, 1, page_tokens=2)
GROUPS = [KV, StateGroup(1, 1, 1, page_tokens=2)]


def make():
    return Scheduler(KvCache(GROUPS, [20, 6], b""), 8, 64, overlap_scheduling=True)


def run(scheduler, prompt, sampling):
    """Each token is its own position, which the proposer knows.

    Returns every step's tokens, and the outputs.
    """
    scheduler.add(Request("r", tuple(prompt), sampling))
    in_flight = deque()
    given = []
    outputs = []
    while True:
        while len(in_flight) < 2 and (batch := scheduler.schedule()):
            in_flight.append(batch)
            given.append(tuple(batch.arrays().token_ids()))
        if not in_flight:
            assert scheduler.cache.counts().used == 0
            return given, outputs
        batch = in_flight.popleft()
        (scheduled,) = batch
        sampled = range(scheduled.end - len(scheduled.draft_tokens), scheduled.end + 1)
        proposal = range(sampled.stop, sampled.stop + 5)
        results = StepResults(sampled, proposals={scheduled.slot: proposal})
        outputs += each_output(scheduler.complete(batch, results))


def test_a_step_is_scheduled_before_its_token_is_known_and_none_after_the_last():
    given, outputs = run(make(), [0], Sampling(4))
    assert given == [(0,), (PLACEHOLDER,), (PLACEHOLDER,), (PLACEHOLDER,)]
    assert [output.token.id for output in outputs] == [1, 2, 3, 4]


def test_draft_tokens_go_on_from_where_the_step_in_flight_will_end():
    cache = KvCache([KV], [20], b"")
    scheduler = Scheduler(cache, 8, 64, overlap_scheduling=True, max_draft_tokens=2)
    given, outputs = run(scheduler, [0], Sampling(20))
    assert [output.token.id for output in outputs] == list(range(1, 21))
    assert all(tokens[0] == PLACEHOLDER for tokens in given[1:])
    assert scheduler.accepted_tokens == scheduler.drafted_tokens >= 10


@pytest.mark.parametrize("stop", [6, 7])
def test_the_step_beyond_a_stop_token_is_dropped_and_costs_the_next_turn_no_hit(stop):
    scheduler = make()
    given, outputs = run(scheduler, [0], Sampling(20, stop_token_ids=frozenset([stop])))
    assert len(given) == stop + 1
    assert [output.token.id for output in outputs] == list(range(1, stop + 1))
    assert scheduler.cache.pools[1].counts().cached == 1
    assert run(scheduler, range(12), Sampling(1))[1][0].cached_tokens == 6


def test_a_cancelled_sequence_keeps_its_pages_until_its_last_step_has_ended():
    scheduler = Scheduler(KvCache([KV], [20], b""), 8, 64, overlap_scheduling=True)
    scheduler.add(Request("r", (1, 2, 3), Sampling(9)))
    batches = [scheduler.schedule(), scheduler.schedule()]
    scheduler.cancel("r")
    used = []
    for batch in batches:
        used.append(scheduler.cache.counts().used)
        scheduler.complete(batch, all_rows_give(batch, 9))
    assert [*used, scheduler.cache.counts().used] == [2, 2, 0]


def test_a_decode_step_is_as_small_for_a_long_sequence_as_for_a_short_one():
    def decode_step_bytes(prompt_tokens):
        scheduler = Scheduler(KvCache([KV], [5000], b""), 8, 9000, overlap_scheduling=True)
        scheduler.add(Request("r", (1,) * prompt_tokens, Sampling(9, presence_penalty=1)))
        scheduler.schedule()
        batch = scheduler.schedule()
        arrays = batch.arrays()
        assert not batch.admitted
        return len(arrays.segments + arrays.tokens + arrays.table_writes)

    assert decode_step_bytes(8000) == decode_step_bytes(2) > 0


@pytest.mark.parametrize(("separates_replies", "hit_tokens"), [(False, 8), (True, 2)])
def test_a_reply_with_its_own_arithmetic_never_passes_for_a_prompt(separates_replies, hit_tokens):
    cache = KvCache([KV], [20], b"", separates_replies=separates_replies)
    scheduler = Scheduler(cache, 8, 64, overlap_scheduling=True)
    run(scheduler, range(3), Sampling(6))
    assert run(scheduler, range(12), Sampling(1))[1][0].cached_tokens == hit_tokens


def test_such_a_reply_is_cached_only_if_it_is_preempted():
    scheduler = Scheduler(KvCache([KV], [20], b"", separates_replies=True), 2, 64)
    run(scheduler, range(3), Sampling(9))
    assert scheduler.cache.counts().cached == 1

    for choice in ("first", "further"):
        scheduler.add(Request(choice, (5, 5, 5), Sampling(20), parent_id="parent"))
    for _ in range(6):
        batch = scheduler.schedule()
        scheduler.complete(batch, all_rows_give(batch, 9))
    scheduler.add(Request("newcomer", (6,), Sampling(1)))
    while not scheduler.preemptions:
        batch = scheduler.schedule()
        scheduler.complete(batch, all_rows_give(batch, 9))
    assert scheduler.cache.hit_tokens(scheduler.waiting["further"]) == 8


@pytest.mark.parametrize("step_tokens", [16, 64, 100])
def test_a_full_batch_leaves_room_for_a_recurrent_models_prompt(step_tokens):
    asked = EngineOptions(max_num_batched_tokens=step_tokens, max_num_seqs=80)
    options = with_room_for_a_prompt_chunk(asked)
    groups = [KvGroup(1, 1, 1), StateGroup(1, 1, 1)]
    cache = KvCache(groups, [1000, 1000], b"", separates_replies=True)
    scheduler = Scheduler(cache, options.max_num_seqs, options.step_tokens)

    def step():
        batch = scheduler.schedule()
        scheduler.complete(batch, all_rows_give(batch, 9))

    for stream in range(scheduler.max_sequences - 1):
        scheduler.add(Request(str(stream), (stream,), Sampling(99)))
    step()
    scheduler.add(Request("prompt", (7,) * 128, Sampling(9)))
    step()
    step()
    assert scheduler.running["prompt"].num_computed_tokens == 128

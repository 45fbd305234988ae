"""The router's decisions in the seeded simulator, and proof that the simulator can see faults."""

import re
from collections import Counter

import pytest

from kvrelay.directory.index import TierIndex
from kvrelay.services.router.routing import dispatcher, placement
from kvrelay.services.router.routing.attempts import Attempts
from kvrelay.services.router.routing.dispatcher import Dispatcher
from kvrelay.services.router.routing.handovers import Handovers
from kvrelay.services.router.routing.registry import WorkerRegistry
from support import routing_scenarios as scenarios
from support.routing_simulator import RoutingWorld
from support.routing_workers import InvariantError

SEEDS = range(60)
QUICK_SEEDS = range(60, 65)


def simulate(scenario, seeds=SEEDS):
    """Returns how often each event happened. A broken invariant raises InvariantError."""
    return sum((RoutingWorld(seed, scenario).run().counts for seed in seeds), Counter())


def violations(scenario):
    """Yields the message of each seed that breaks an invariant."""
    for seed in SEEDS:
        try:
            RoutingWorld(seed, scenario).run()
        except InvariantError as error:
            yield str(error)


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.rolling_settings,
        scenarios.rolling_pool_sizes,
        scenarios.rolling_weights,
        scenarios.two_serves,
        scenarios.two_models_in_one_redis,
        scenarios.poisoned_request,
        scenarios.rolling_drains,
        scenarios.everything_drains,
        scenarios.agents,
    ],
)
def test_every_invariant_holds_for_a_few_seeds(scenario):
    assert simulate(scenario, QUICK_SEEDS)["finished"] > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "must_happen"),
    [
        (scenarios.rolling_settings, ["checked again", "unknown name"]),
        (
            scenarios.rolling_pool_sizes,
            ["filled its pool", "moved to a larger pool", "changed arithmetic"],
        ),
        (
            scenarios.rolling_weights,
            ["checked again", "model changed", "refusals seen", "went to a draining worker"],
        ),
        (scenarios.two_serves, ["refusals seen"]),
        (scenarios.two_models_in_one_redis, ["refusals seen"]),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_every_invariant_holds_while_workers_change(scenario, must_happen):
    counts = simulate(scenario)
    for event in ("finished", "resumed", "hung up", *must_happen):
        assert counts[event] >= 10, event


@pytest.mark.slow
@pytest.mark.parametrize("scenario", [scenarios.rolling_drains, scenarios.everything_drains])
def test_a_draining_workers_streams_move_with_their_kv_or_stay_but_are_never_lost(scenario):
    counts = simulate(scenario, range(30))
    for event in ("handed over", "resumed in place"):
        assert counts[event] >= 5, event


@pytest.mark.slow
def test_an_agents_turn_computes_only_its_new_tokens_wherever_it_lands():
    counts = simulate(scenarios.agents, range(30))
    for event in ("prefill fetched from decode", "decode fetched from decode"):
        assert counts[event] >= 10, event


def test_replies_wait_for_their_crashed_worker_though_another_offers_its_name():
    counts = simulate(scenarios.other_weights_under_our_name)
    assert counts["resumed"] >= len(SEEDS)
    assert counts["model changed"] == 0


@pytest.mark.slow
def test_a_request_that_kills_workers_is_stopped_and_takes_no_neighbour_with_it():
    counts = simulate(scenarios.poisoned_request)
    assert counts["poison stopped"] > len(SEEDS) / 2
    assert counts["outlived too many"] == 0


# Each of the following functions puts a fault into the router, which the simulator must find.


def learn_settings_once(monkeypatch):
    choose = WorkerRegistry._choose_leaders

    def keep_the_first(self, replies_wait):
        leaders = choose(self, replies_wait)
        return self._leaders if leaders and leaders[0].identity == self.identity else leaders

    monkeypatch.setattr(WorkerRegistry, "_choose_leaders", keep_the_first)


def never_check_again(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_should_check_again", lambda self, parent: False)


def move_only_to_pools_that_hold_the_whole_reply(monkeypatch):
    def with_room_for_all(request, workers):
        length = request.prompt_length + request.max_tokens
        return [worker for worker in workers if length <= worker.max_tokens]

    monkeypatch.setattr(dispatcher, "with_room", with_room_for_all)


def never_move_to_a_larger_pool(monkeypatch):
    monkeypatch.setattr(Dispatcher, "_has_outgrown_its_worker", lambda self, request: False)


def ignore_arithmetic(monkeypatch):
    monkeypatch.setattr(dispatcher, "preferred_decoders", lambda request, decoders: decoders)


def resume_on_whatever_is_served(monkeypatch):
    pool = WorkerRegistry.pool
    monkeypatch.setattr(WorkerRegistry, "pool", lambda self, _: pool(self, self.identity))


def tell_no_worker_that_it_is_refused(monkeypatch):
    monkeypatch.setattr(WorkerRegistry, "_refusal", lambda self, worker: "")


def let_unlisted_workers_lead(monkeypatch):
    monkeypatch.setattr(WorkerRegistry, "_may_lead", lambda self, worker: worker.role == "decode")


def let_a_bystander_take_over(monkeypatch):
    monkeypatch.setattr(WorkerRegistry, "remove", lambda self, worker: self._workers.remove(worker))


def name_no_holder(monkeypatch):
    monkeypatch.setattr(placement.Hits, "holders_for", lambda self, fetcher: placement.Holders())


def rely_on_the_directory_alone(monkeypatch):
    monkeypatch.setattr(Attempts, "note_decoded_pages", lambda self, request, now_s: None)


def ignore_the_tiers(monkeypatch):
    monkeypatch.setattr(TierIndex, "has_listings", False)


def never_give_up_a_handover(monkeypatch):
    monkeypatch.setattr(Handovers, "_is_hopeless", lambda *arguments: False)


def hand_over_to_any_arithmetic(monkeypatch):
    def any_decoder(self, request, source, now_s):
        return self._able_decoders(request)

    monkeypatch.setattr(Handovers, "_good_enough_decoders", any_decoder)


def isolate_no_suspect(monkeypatch):
    monkeypatch.setattr(dispatcher, "_SUSPECT_LOSSES", 99)


@pytest.mark.parametrize(
    ("take_out_fix", "scenario", "violation"),
    [
        (learn_settings_once, scenarios.rolling_settings, "template|name"),
        (never_check_again, scenarios.rolling_settings, "template"),
        (
            move_only_to_pools_that_hold_the_whole_reply,
            scenarios.rolling_pool_sizes,
            "cut off|room",
        ),
        (never_move_to_a_larger_pool, scenarios.rolling_pool_sizes, "cut off"),
        (ignore_arithmetic, scenarios.rolling_pool_sizes, "another arithmetic"),
        (never_check_again, scenarios.rolling_weights, "without a token|refused worker"),
        (resume_on_whatever_is_served, scenarios.rolling_weights, "other weights|model was still"),
        (tell_no_worker_that_it_is_refused, scenarios.rolling_weights, "not told"),
        (let_unlisted_workers_lead, scenarios.two_serves, "Another model|without a token"),
        (let_a_bystander_take_over, scenarios.other_weights_under_our_name, "Another model"),
        (let_a_bystander_take_over, scenarios.two_models_in_one_redis, "Another model|without a"),
        (name_no_holder, scenarios.agents, "computed again"),
        (rely_on_the_directory_alone, scenarios.agents, "computed again"),
        (ignore_the_tiers, scenarios.agents, "computed again"),
        (never_give_up_a_handover, scenarios.everything_drains, "lost its worker"),
        (hand_over_to_any_arithmetic, scenarios.rolling_pool_sizes, "time to finish"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_simulator_fails_when_a_fix_is_taken_out(
    monkeypatch, take_out_fix, scenario, violation
):
    take_out_fix(monkeypatch)
    assert any(re.search(violation, text) for text in violations(scenario))


def test_without_isolation_the_neighbours_of_a_poisoned_request_fail(monkeypatch):
    isolate_no_suspect(monkeypatch)
    assert simulate(scenarios.poisoned_request)["outlived too many"] > 0

"""Continuous batching: decides which tokens of which sequences each step computes.

A sequence's computed count chases its length, under a budget of tokens for each step. Prefill,
decode and colocated serving are therefore one loop: schedule, run, complete. The scheduler does
not know its worker's role. Transfers of KV reach it as connectors, and the order of its queue
comes from a policy.

A second step may be scheduled before the first completes, and steps complete in order. Under
overlap scheduling, the second step also takes the tokens that the first is still sampling. It
then supposes that the first accepts all of its draft tokens, and the device corrects the positions.
"""

import itertools
import math
from collections import abc
from dataclasses import dataclass
from functools import partial

from kvrelay.engine import fairness
from kvrelay.engine.batch import ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.cache.pages import PageRef
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.pauses import PausedReplies
from kvrelay.engine.progress import Progress
from kvrelay.engine.queue_policy import QueuePolicy
from kvrelay.engine.request import Finish, Output, Request, StepOutputs, Token
from kvrelay.engine.sequence import NO_SLOT, Sequence
from kvrelay.engine.spec_decode.proposer import Speculation
from kvrelay.graph.cache_specs import MAX_PROMPT_LOGPROB_ROWS

_REPLAY_PRIORITY = 1 << 62
# Beside other requests, the replays' prompts get so few tokens that a step takes little longer.
_REPLAY_STEP_TOKENS = 16
_LONE_REPLAY_STEP_TOKENS = 64  # Alone they get more, but a new request has to wait for that step.
# A preempted replay starts from nothing. After so many starts, it waits for the worker to be idle.
_REPLAY_STARTS_UNDER_LOAD = 3


@dataclass
class _Step:
    """The step that is being put together, and what is left of its budget."""

    batch: ScheduledBatch
    tokens_left: int
    replay_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        max_sequences: int,
        max_step_tokens: int,
        *,
        queue_policy: QueuePolicy | None = None,
        overlap_scheduling: bool = False,
        max_draft_tokens: int = 0,
        least_share: int = fairness.CPU_SHARE,
    ) -> None:
        """With `max_draft_tokens`, the runner's proposals are verified. The cache must then be
        able to forget a token, which a recurrent state cannot.

        `least_share` is how many rows of a step one request may always have, whoever else runs.
        """
        self.cache = cache
        self.queue_policy = queue_policy or QueuePolicy()
        self.connectors: list[KvConnector] = []
        self.max_draft_tokens = max_draft_tokens
        self.overlap_scheduling = overlap_scheduling
        # Every running sequence must be able to get a token in every step.
        self.max_sequences = min(max_sequences, max_step_tokens)
        self.max_step_tokens = max_step_tokens

        # These are keyed by request id. The running sequences are in the order of their starts.
        self.running: dict[str, Sequence] = {}
        self.loading: dict[str, Sequence] = {}  # Sources are filling the pages of their hits.
        self.waiting: dict[str, Sequence] = {}
        self.paused = PausedReplies(cache)

        self.preemptions = 0

        self._progress = Progress(cache, finish=self.cancel)
        self._shares = fairness.StepShares(least_share)
        self._pending_preemption: Sequence | None = None  # Its step in flight must end first.
        self._free_slots = list(reversed(range(self.max_sequences)))
        self._vacated_slots: list[int] = []  # The runner has yet to be told of these.
        self._arrivals = itertools.count()
        self._step_number = 0
        self._steps_in_flight = 0

    @property
    def prompt_tokens_computed(self) -> int:
        return self._progress.prompt_tokens_computed

    @property
    def drafted_tokens(self) -> int:
        return self._progress.drafted_tokens

    @property
    def accepted_tokens(self) -> int:
        return self._progress.accepted_tokens

    # Requests come and go.

    def add(self, request: Request) -> None:
        """Queues a request whose prompt is computed here."""
        self.enqueue(self.new_sequence(request))

    def new_sequence(
        self,
        request: Request,
        others: abc.Collection[Sequence] = (),
        siblings: abc.Collection[Sequence] = (),
        *,
        is_sent: bool = False,
    ) -> Sequence:
        """Makes a request's sequence, with its place in line, but does not queue it.

        `others` and `siblings` are passed on to the queue policy.
        """
        tokens = [*request.prompt, *request.resumed]
        if taken_over := self._take_over(request, tokens):
            taken_over.is_sent = is_sent
            return taken_over
        sequence = Sequence(
            request=request,
            tokens=tokens,
            block_hasher=self.cache.block_hasher(request),
            arrival=next(self._arrivals),
            is_sent=is_sent,
            speculation=Speculation(tokens) if self.max_draft_tokens else None,
        )
        if request.is_replay:
            sequence.priority = _REPLAY_PRIORITY
            sequence.speculation = None
            return sequence
        sequence.priority = self.queue_policy.priority(
            sequence,
            cache=self.cache,
            tokens_computed=self.prompt_tokens_computed,
            others=others,
            siblings=siblings,
        )
        return sequence

    def enqueue(self, sequence: Sequence) -> None:
        if self.paused.pop(sequence.request_id, None) and sequence.page_tables:
            # As the oldest of the running sequences, it is the last to be preempted.
            self.running = {sequence.request_id: sequence} | self.running
            return
        self.queue_policy.insert(self.waiting, sequence)
        self.cache.loads.look_up(sequence)
        for connector in self.connectors:
            connector.sequence_queued(sequence)

    def reserve(self, sequence: Sequence) -> list[PageRef] | None:
        """Takes the pages for a prompt that is computed elsewhere, if there is room for it.

        Returns those of them that the prefix cache could not fill.
        """
        if not self._has_free_batch_slot():
            return None
        return self.cache.reserve(sequence, self.pages_for_growth())

    def adopt(self, sequence: Sequence, token: Token, cached_tokens: int) -> Output:
        """Goes on with a sequence whose prompt and first token were computed elsewhere."""
        sequence.num_cached_tokens = cached_tokens
        self.running[sequence.request_id] = sequence
        self.cache.advance(sequence, len(sequence.tokens))
        return self._progress.append(sequence, token)

    def cancel(self, request_id: str) -> None:
        for sequences in (self.running, self.loading, self.waiting, self.paused):
            if sequence := sequences.get(request_id):
                for connector in self.connectors:
                    connector.sequence_ending(sequence)
                del sequences[request_id]
                self._free(sequence)

    def fail(self, request_id: str, finish: Finish) -> Output | None:
        """Ends a request with no token. Returns the output, unless a connector has taken it."""
        self.cancel(request_id)
        output = Output(request_id, token=None, finish=finish, cached_tokens=0)
        is_taken = any(connector.take_output(output) for connector in self.connectors)
        return None if is_taken else output

    def _free(self, sequence: Sequence) -> None:
        self.cache.free(sequence)
        self._vacate_slot(sequence)

    def _vacate_slot(self, sequence: Sequence) -> None:
        """A slot can be reused at once, because the runner takes the steps in their order."""
        if sequence.slot != NO_SLOT:
            self._free_slots.append(sequence.slot)
            self._vacated_slots.append(sequence.slot)
            sequence.slot = NO_SLOT

    # A reply is paused, so that another request can go on from its pages.

    def pause(self, request_id: str) -> None:
        """Gives a reply no further step. Does nothing if no reply is being generated for the id."""
        for sequences in (self.running, self.loading, self.waiting):
            sequence = sequences.get(request_id)
            if sequence is None or sequence.is_sent or not sequence.num_output_tokens:
                continue
            del sequences[request_id]
            if sequences is self.loading:
                self._free(sequence)  # Its pages are not filled yet.
            self.paused.add(sequence)

    def _take_over(self, request: Request, tokens: list[int]) -> Sequence | None:
        """Gives a request the paused sequence that it replaces, if that has its KV."""
        sequence = self.paused.get(request.replaces)
        if sequence is None:
            return None
        if not self.paused.can_serve(sequence, tokens):
            self.cancel(request.replaces)
            return None
        for connector in self.connectors:
            connector.sequence_ending(sequence)
        # The runner knows the old request's sampling parameters, so it is told of it afresh.
        self._vacate_slot(sequence)
        self.paused.hand_to(sequence, request)
        return sequence

    def _evict_paused(self) -> bool:
        """Frees the pages of the sequence that was paused last. Returns whether there was one.

        This is only for a sequence that another worker has granted pages. That worker may have no
        room for the paused ones until this one has arrived, so each would wait for the other.
        """
        sequence = self.paused.next_to_evict()
        if sequence is None:
            return False
        self.cache.keep_reply(sequence)
        self._free(sequence)
        self.preemptions += 1
        return True

    # Waiting sequences and connectors take turns for batch slots and pages.

    def next_in_line(self) -> Sequence | None:
        """Returns the sequence that gets room next, whether it waits here or in a connector.

        Requests that have no choice in a batch slot go before those that have one, and replays
        go last.
        """
        awaiting_pages = [connector.awaiting_pages() for connector in self.connectors]
        if not self.waiting and not any(awaiting_pages):
            return None
        served = self._served_parents()
        first_unserved = self._first_in_line(awaiting_pages, skipped_parents=served)
        first = first_unserved or self._first_in_line(awaiting_pages, skipped_parents=())
        return first or next(filter(self._may_start_replay, self.waiting.values()), None)

    def make_way_for(self, newcomer: Sequence) -> bool:
        """Preempts a replay or another request's further choice. Returns whether that is done."""
        if newcomer.request.is_replay:
            return False
        holds_up_a_handoff = self.paused and any(each.is_sent for each in self.waiting.values())
        if holds_up_a_handoff and self._evict_paused():
            return True
        has_replay = fairness.youngest_replay(self.running.values()) is not None
        is_served = newcomer.parent_id in self._served_parents()
        if not has_replay and (is_served or self.cache.is_about_to_gain_pages()):
            return False
        return self._preempt_further_choice()

    def _first_in_line(
        self, awaiting_pages: list[abc.Collection[Sequence]], skipped_parents: abc.Collection[str]
    ) -> Sequence | None:
        """Returns the earliest arrival among the heads of the queues."""
        startable = filter(self._is_in_line, self.waiting.values())
        heads: list[Sequence] = []
        for queue in (startable, *awaiting_pages):
            eligible = (each for each in queue if each.parent_id not in skipped_parents)
            heads += itertools.islice(eligible, 1)
        return min(heads, key=lambda head: head.arrival, default=None)

    def _is_in_line(self, sequence: Sequence) -> bool:
        if sequence.request.is_replay:
            return False
        return not self.cache.is_shut_out(sequence) and not self.cache.is_delayed(sequence)

    def _may_start_replay(self, sequence: Sequence) -> bool:
        if not sequence.request.is_replay:
            return False
        return sequence.preemptions < _REPLAY_STARTS_UNDER_LOAD or self._runs_only_replays()

    def _runs_only_replays(self) -> bool:
        return all(each.request.is_replay for each in self.running.values())

    def _receiving(self) -> list[Sequence]:
        """Returns the sequences whose KV is on its way, from a source or through a connector."""
        handed_off = [each for connector in self.connectors for each in connector.receiving()]
        return [*self.loading.values(), *handed_off]

    def _served_parents(self) -> abc.Collection[str]:
        return fairness.count_choices([*self.running.values(), *self._receiving()])

    def _has_free_batch_slot(self) -> bool:
        taken = len(self.running) + self.paused.count_with_pages() + len(self._receiving())
        return taken < self.max_sequences

    def pages_for_growth(self) -> int:
        """Returns how many pages let every sequence here, or on its way here, take one more."""
        return self._watermark() + len(self._receiving())

    def _watermark(self) -> int:
        """Returns the pages that a newcomer must leave free, or it would be preempted at once."""
        return len(self.running)

    # A step is scheduled.

    def schedule(self) -> ScheduledBatch:
        """Returns the next step, which is empty if there is nothing to compute."""
        self._step_number += 1
        batch = ScheduledBatch(self._step_number)
        step = _Step(batch, tokens_left=self.max_step_tokens)
        self._finish_pending_preemption()

        for sequence in self.queue_policy.order(self._shares.select(self._ready())):
            if step.tokens_left and sequence.wants_only_next_token:
                # This is nearly every row of a busy worker, so it skips the checks below.
                batch.add_decode(sequence, self.cache.begin_decode(sequence, batch.number))
                step.tokens_left -= 1
                continue
            can_be_overtaken = sequence.priority > 0 and sequence.is_prefilling
            if can_be_overtaken:
                self._start_waiting(step, more_urgent_than=sequence.priority)
            # A sequence that was preempted for this step may even have started again in it.
            is_running = sequence.request_id in self.running
            was_preempted = not is_running or sequence.last_step == batch.number
            budget = self._budget(sequence, step)
            if budget and not was_preempted and self._make_room(sequence):
                self._schedule_tokens(sequence, step, budget)
        self._start_waiting(step)

        if batch:
            self._steps_in_flight += 1
            batch.vacated_slots = self._vacated_slots
            self._vacated_slots = []
        return batch

    def _ready(self) -> list[Sequence]:
        """Returns the running sequences that have a token to compute.

        That may be a placeholder for the token that the step in flight is sampling. If that token
        ends the request after all, the further step's result is dropped.
        """
        has_placeholders = self.overlap_scheduling and self._steps_in_flight == 1
        ready = [
            each
            for each in self.running.values()
            if each.num_scheduled_tokens < len(each.tokens)
            or (has_placeholders and each.num_scheduled_tokens + 1 < each.max_length)
        ]
        if self._pending_preemption in ready:
            ready.remove(self._pending_preemption)
        return ready

    def _budget(self, sequence: Sequence, step: _Step) -> int:
        """Returns how many tokens the sequence may have in this step, which may be none."""
        budget = step.tokens_left
        if sequence.request.is_replay:
            budget = min(budget, max(0, self._replay_step_tokens() - step.replay_tokens))
        is_in_reply = sequence.num_scheduled_tokens >= sequence.prompt_length
        if is_in_reply:
            return budget
        if sequence.needs_prompt_logprobs:
            budget = min(budget, MAX_PROMPT_LOGPROB_ROWS - step.batch.num_prompt_logprob_rows)
        return budget if budget >= self.cache.fewest_step_tokens(sequence) else 0

    def _start_waiting(self, step: _Step, more_urgent_than: float = math.inf) -> None:
        """Starts waiting sequences in their order, for as long as the step has room."""
        while step.tokens_left > 0 and self.waiting:
            first = self.next_in_line()
            if first is None or first.request_id not in self.waiting:
                return  # If a connector's sequence is first, nothing may overtake it.
            if not self._budget(first, step) or first.priority >= more_urgent_than:
                return
            if not self._try_to_start(first, step) and not self.make_way_for(first):
                return

    def _replay_step_tokens(self) -> int:
        """Returns how many tokens of a step all replays may have, besides their plain decodes."""
        tokens = _LONE_REPLAY_STEP_TOKENS if self._runs_only_replays() else _REPLAY_STEP_TOKENS
        return max(tokens, self.cache.prompt_chunk_tokens)

    def _try_to_start(self, sequence: Sequence, step: _Step) -> bool:
        """Returns False if there is no room. It joins a later step if it has pages to load."""
        if not self._has_free_batch_slot():
            return False
        watermark = self._watermark() + len(self.loading)
        pages_to_load = self.cache.allocate(sequence, watermark, self.max_step_tokens)
        if pages_to_load is None:
            return False
        del self.waiting[sequence.request_id]
        if pages_to_load:
            self.loading[sequence.request_id] = sequence
            self.cache.loads.begin(pages_to_load, sequence, partial(self._loads_ended, sequence))
        else:
            self._run(sequence)
            self._schedule_tokens(sequence, step, self._budget(sequence, step))
        return True

    def _loads_ended(self, sequence: Sequence, is_whole: bool) -> None:
        """If a page did not come, the sequence starts again from whatever the cache has now."""
        if self.loading.get(sequence.request_id) is not sequence:
            return  # It has been cancelled.
        del self.loading[sequence.request_id]
        if is_whole:
            self._run(sequence)
        else:
            self._start_over(sequence)

    def _run(self, sequence: Sequence) -> None:
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        self.running[sequence.request_id] = sequence

    def _start_over(self, sequence: Sequence) -> None:
        """Frees a sequence's pages, and puts it at the head of the waiting ones."""
        self._free(sequence)
        self.waiting = {sequence.request_id: sequence} | self.waiting

    def _schedule_tokens(self, sequence: Sequence, step: _Step, budget: int) -> None:
        """Adds as many of a sequence's tokens to the step as its budget allows."""
        batch = step.batch
        if sequence.slot == NO_SLOT:
            batch.admit(sequence, self._free_slots.pop())
        start = sequence.num_scheduled_tokens
        length = sequence.length_with_placeholder
        draft_tokens: abc.Sequence[int] = ()
        if sequence.speculation:
            draft_tokens = self._choose_draft_tokens(sequence, sequence.speculation, budget)
            sequence.speculation.last_drafted = draft_tokens

        furthest_end = min(length + len(draft_tokens), start + budget)
        watermark_of_others = self._watermark() - 1
        end, written_states = self.cache.begin_step(
            sequence, batch.number, furthest_end, watermark_of_others
        )
        logprob_targets: abc.Sequence[int] = ()
        if sequence.needs_prompt_logprobs:
            logprob_targets = sequence.request.prompt[start + 1 : end + 1]
        scheduled = ScheduledSequence(
            sequence=sequence,
            slot=sequence.slot,
            start=start,
            end=end,
            samples=end >= length,
            logprob_targets=logprob_targets,
            draft_tokens=draft_tokens,
            written_states=written_states,
        )
        batch.add(scheduled)
        step.tokens_left -= end - start
        if sequence.request.is_replay:
            step.replay_tokens += end - start

    def _choose_draft_tokens(
        self, sequence: Sequence, speculation: Speculation, budget: int
    ) -> abc.Sequence[int]:
        """Gives draft tokens only the budget and the pages that no other sequence needs."""
        is_in_reply = sequence.num_scheduled_tokens >= sequence.prompt_length
        if sequence.is_prefilling or not is_in_reply:
            return ()
        has_placeholder = sequence.num_unscheduled_tokens <= 0
        draft_tokens = speculation.worth_verifying(len(self.running), follows_step=has_placeholder)
        length = sequence.length_with_placeholder
        tokens_still_wanted = sequence.max_length - length - 1
        unneeded_budget = budget - len(self.running)
        most = min(
            self.max_draft_tokens, tokens_still_wanted, unneeded_budget, self.cache.page_tokens
        )
        if most <= 0 or not draft_tokens:
            return ()
        draft_tokens = draft_tokens[:most]
        is_above_watermark = all(pool.available > self._watermark() for pool in self.cache.pools)
        if is_above_watermark and self.cache.grow(sequence, length + len(draft_tokens)):
            return draft_tokens
        return ()

    # When pages run out, sequences are preempted, and computed again later.

    def starved_requests(self) -> list[str]:
        """Returns the requests that wait for pages, if none can go on until some are freed."""
        if not self._is_starved():
            return []
        waiting = [each for each in self.waiting.values() if not self.cache.is_delayed(each)]
        return [*self.running, *(each.request_id for each in waiting)]

    def _is_starved(self) -> bool:
        """Says whether no request here can go on until some pages are freed."""
        for sequence in self.running.values():
            end = self.cache.shortest_step_end(sequence)
            if sequence.is_in_flight or self.cache.can_grow(sequence, end):
                return False
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts until this sequence can grow: further choices first, and then the youngest.

        Returns False if the sequence has to wait, as it does if it would be the next victim itself.
        """
        if self.cache.awaits_snapshot_page(sequence):
            return False
        while not self.cache.grow(sequence, self.cache.shortest_step_end(sequence)):
            if sequence.is_in_flight:
                # Do not preempt for a placeholder token: the request may stop before it is needed.
                # Nor for a prompt's next chunk: its step in flight is about to free windowed pages.
                return False
            if self.cache.is_shut_out(sequence):
                self._preempt(sequence)
                return False
            if self.cache.is_about_to_gain_pages():
                return False
            if sequence.is_sent and self._evict_paused():
                continue
            further_choice = fairness.choice_to_preempt(self.running.values())
            if further_choice:
                if further_choice is sequence or not self._preempt_further_choice():
                    return False
                continue
            if sequence.is_prefilling and not self._is_starved():
                return False  # No newcomer gets the pages that it lacks, so they will come free.
            youngest = next(reversed(self.running.values()))
            # Preempting frees no page that a step holds, so wait for the step in flight first.
            if youngest is sequence or self._steps_in_flight or youngest.is_in_flight:
                return False
            self._preempt(youngest)
        return True

    def _preempt_further_choice(self) -> bool:
        victim = fairness.choice_to_preempt(self.running.values())
        if victim is None:
            return False
        if victim.is_in_flight:
            self._pending_preemption = victim
            return False
        self._preempt(victim)
        return True

    def _finish_pending_preemption(self) -> None:
        victim = self._pending_preemption
        if victim is None or victim.is_in_flight:
            return
        self._pending_preemption = None
        if victim.request_id in self.running:
            self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence.request_id]
        if sequence is self._pending_preemption:
            self._pending_preemption = None
        self.cache.keep_reply(sequence)
        self._start_over(sequence)
        sequence.preemptions += 1
        if not sequence.request.is_replay:
            self.preemptions += 1

    # A step completes.

    def complete(self, batch: ScheduledBatch, results: StepResults) -> StepOutputs:
        """Takes in the results of the oldest step in flight. Returns the outputs for routers."""
        self._steps_in_flight -= 1
        for connector in self.connectors:
            connector.step_computed(batch)
        self.cache.step_ended(batch.number)

        outputs = self._progress.take_results(batch, results)
        for connector in self.connectors:
            outputs.detailed = [
                each for each in outputs.detailed if not connector.take_output(each)
            ]
        return outputs

"""Continuous batching: decides which tokens of which sequences each step computes.

A sequence's computed count chases its length, under a budget of tokens for each step. Prefill,
decode and colocated serving are therefore one loop: schedule, run, complete. The scheduler does
not know its worker's role. Transfers of KV reach it as connectors, and the order of its queue
comes from a policy.

A second step may be scheduled before the first completes, and steps complete in order. Under
overlap scheduling, the second step also takes the tokens that the first is still sampling.
"""

import itertools
import math
from collections import abc
from dataclasses import dataclass, field, replace

from kvrelay.engine import fairness
from kvrelay.engine.batch import (
    PLACEHOLDER,
    SamplingMetadata,
    ScheduledBatch,
    ScheduledSequence,
    StepResults,
)
from kvrelay.engine.cache.kv_cache import KvCache, PageRef
from kvrelay.engine.connector import KvConnector
from kvrelay.engine.queue_policy import QueuePolicy
from kvrelay.engine.request import Finish, Output, Request, Token
from kvrelay.engine.sequence import Sequence
from kvrelay.engine.spec_decode.proposer import Speculation
from kvrelay.graph.cache_specs import MAX_PROMPT_LOGPROB_ROWS


@dataclass
class _Step:
    """The step that is being put together, and what is left of its budgets."""

    tokens_left: int
    prompt_logprob_rows_left: int = MAX_PROMPT_LOGPROB_ROWS
    scheduled: list[ScheduledSequence] = field(default_factory=list)

    def budget_for(self, sequence: Sequence) -> int:
        if sequence.needs_prompt_logprobs:
            return min(self.tokens_left, self.prompt_logprob_rows_left)
        return self.tokens_left

    def add(self, scheduled: ScheduledSequence) -> None:
        self.scheduled.append(scheduled)
        self.tokens_left -= len(scheduled.tokens)
        self.prompt_logprob_rows_left -= len(scheduled.logprob_targets)


class Scheduler:
    def __init__(
        self,
        cache: KvCache,
        max_sequences: int,
        max_step_tokens: int,
        *,
        queue_policy: QueuePolicy | None = None,
        overlap_scheduling: bool = False,
        speculates: bool = False,
        least_share: int = fairness.CPU_SHARE,
    ) -> None:
        """`speculates` schedules the runner's draft tokens. The cache must then be able to forget
        a token, which a recurrent state cannot.

        `least_share` is how many rows of a step one request may always have, whoever else runs.
        """
        self.cache = cache
        self.queue_policy = queue_policy or QueuePolicy()
        self.connectors: list[KvConnector] = []
        self.speculates = speculates
        # A draft token cannot be proposed before the token ahead of it is known.
        self.overlap_scheduling = overlap_scheduling and not speculates
        # Every running sequence must be able to get a token in every step.
        self.max_sequences = min(max_sequences, max_step_tokens)
        self.max_step_tokens = max_step_tokens

        # Both are keyed by request id. The running sequences are in the order of their starts.
        self.running: dict[str, Sequence] = {}
        self.waiting: dict[str, Sequence] = {}

        self.prompt_tokens_computed = 0
        self.preemptions = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0

        self._shares = fairness.StepShares(least_share)
        self._pending_preemption: Sequence | None = None  # Its step in flight must end first.
        self._arrivals = itertools.count()
        self._step_number = 0
        self._steps_in_flight = 0

    # Requests come and go.

    def add(self, request: Request) -> None:
        """Queues a request whose prompt is computed here."""
        self.enqueue(self.new_sequence(request))

    def new_sequence(
        self,
        request: Request,
        others: abc.Collection[Sequence] = (),
        siblings: abc.Collection[Sequence] = (),
    ) -> Sequence:
        """Makes a request's sequence, with its place in line, but does not queue it.

        `others` and `siblings` are passed on to the queue policy.
        """
        tokens = [*request.prompt, *request.resumed]
        sequence = Sequence(
            request=request,
            tokens=tokens,
            block_hasher=self.cache.block_hasher(request.cache_salt),
            arrival=next(self._arrivals),
            speculation=Speculation(tokens) if self.speculates else None,
        )
        sequence.priority = self.queue_policy.priority(
            sequence,
            cache=self.cache,
            tokens_computed=self.prompt_tokens_computed,
            others=others,
            siblings=siblings,
        )
        return sequence

    def enqueue(self, sequence: Sequence) -> None:
        self.queue_policy.insert(self.waiting, sequence)

    def reserve(self, sequence: Sequence) -> list[PageRef] | None:
        """Takes the pages for a prompt that is computed elsewhere, if there is room for it.

        Returns those of them that the prefix cache could not fill.
        """
        if not self._has_free_batch_slot():
            return None
        return self.cache.reserve(sequence, self._watermark() + len(self._receiving()))

    def adopt(self, sequence: Sequence, token: Token, cached_tokens: int) -> Output:
        """Goes on with a sequence whose prompt and first token were computed elsewhere."""
        sequence.num_cached_tokens = cached_tokens
        self.running[sequence.request.id] = sequence
        self.cache.advance(sequence, len(sequence.tokens), step_tables=())
        return self._append(sequence, token)

    def cancel(self, request_id: str) -> None:
        sequence = self.running.pop(request_id, None) or self.waiting.pop(request_id, None)
        if sequence:
            self.cache.free(sequence)

    # Waiting sequences and connectors take turns for batch slots and pages.

    def next_in_line(self) -> Sequence | None:
        """Returns the sequence that gets room next, whether it waits here or in a connector.

        Requests that have no choice in a batch slot go before those that have one.
        """
        awaiting_pages = [connector.awaiting_pages() for connector in self.connectors]
        if not self.waiting and not any(awaiting_pages):
            return None
        served = self._served_parents()
        first_unserved = self._first_in_line(awaiting_pages, skipped_parents=served)
        return first_unserved or self._first_in_line(awaiting_pages, skipped_parents=())

    def make_way_for(self, newcomer: Sequence) -> bool:
        """Preempts another request's further choice. Returns whether that has happened already."""
        if newcomer.request.parent_id in self._served_parents():
            return False
        return self._preempt_further_choice()

    def _first_in_line(
        self, awaiting_pages: list[abc.Collection[Sequence]], skipped_parents: abc.Collection[str]
    ) -> Sequence | None:
        """Returns the earliest arrival among the heads of the queues."""
        startable = (each for each in self.waiting.values() if not self.cache.is_shut_out(each))
        heads: list[Sequence] = []
        for queue in (startable, *awaiting_pages):
            eligible = (each for each in queue if each.request.parent_id not in skipped_parents)
            heads += itertools.islice(eligible, 1)
        return min(heads, key=lambda head: head.arrival, default=None)

    def _receiving(self) -> list[Sequence]:
        return [sequence for connector in self.connectors for sequence in connector.receiving()]

    def _served_parents(self) -> abc.Collection[str]:
        return fairness.count_choices([*self.running.values(), *self._receiving()])

    def _has_free_batch_slot(self) -> bool:
        return len(self.running) + len(self._receiving()) < self.max_sequences

    def _watermark(self) -> int:
        """Returns the pages that a newcomer must leave free, or it would be preempted at once."""
        return len(self.running)

    # A step is scheduled.

    def schedule(self) -> ScheduledBatch:
        """Returns the next step, which is empty if there is nothing to compute."""
        step = _Step(tokens_left=self.max_step_tokens)
        self._step_number += 1
        self._finish_pending_preemption()

        ready = [sequence for sequence in self.running.values() if self._is_ready(sequence)]
        ready = self._shares.select(ready)
        for sequence in self.queue_policy.order(ready):
            can_be_overtaken = sequence.is_prefilling and sequence.priority > 0
            if can_be_overtaken:
                self._start_waiting(step, more_urgent_than=sequence.priority)
            was_preempted = not sequence.page_tables
            if step.budget_for(sequence) > 0 and not was_preempted and self._make_room(sequence):
                self._schedule_tokens(sequence, step)
        self._start_waiting(step)

        if step.scheduled:
            self._steps_in_flight += 1
        return tuple(step.scheduled)

    def _is_ready(self, sequence: Sequence) -> bool:
        if sequence is self._pending_preemption:
            return False
        return sequence.num_unscheduled_tokens > 0 or self._can_take_placeholder(sequence)

    def _can_take_placeholder(self, sequence: Sequence) -> bool:
        """Says whether a step can be scheduled for the token that the one in flight is sampling.

        If that token ends the request after all, the further step's result is dropped.
        """
        if not self.overlap_scheduling or self._steps_in_flight != 1:
            return False
        sampling = sequence.request.sampling
        is_being_sampled = sequence.num_unscheduled_tokens == 0
        wants_further_token = sequence.num_output_tokens + 1 < sampling.max_tokens
        needs_token_on_host = sampling.needs_history or sequence.needs_prompt_logprobs
        return is_being_sampled and wants_further_token and not needs_token_on_host

    def _start_waiting(self, step: _Step, more_urgent_than: float = math.inf) -> None:
        """Starts waiting sequences in their order, for as long as the step has room."""
        while step.tokens_left > 0 and self.waiting:
            first = self.next_in_line()
            if first is None or first.request.id not in self.waiting:
                return  # If a connector's sequence is first, nothing may overtake it.
            if step.budget_for(first) <= 0 or first.priority >= more_urgent_than:
                return
            if self._has_free_batch_slot() and self.cache.allocate(first, self._watermark()):
                self._start(first, step)
            elif not self.make_way_for(first):
                return

    def _start(self, sequence: Sequence, step: _Step) -> None:
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed_tokens
        del self.waiting[sequence.request.id]
        self.running[sequence.request.id] = sequence
        self._schedule_tokens(sequence, step)

    def _schedule_tokens(self, sequence: Sequence, step: _Step) -> None:
        """Adds as many of a sequence's tokens to the step as its budget allows."""
        request = sequence.request
        budget = step.budget_for(sequence)
        start = sequence.num_scheduled_tokens
        length = sequence.length_with_placeholder
        draft_tokens = self._choose_draft_tokens(sequence, budget)

        furthest_end = min(length + len(draft_tokens), start + budget)
        end, tables = self.cache.pin_for_step(sequence, furthest_end)
        sequence.last_step = self._step_number

        sampling_metadata = None
        if end >= length:
            history = tuple(sequence.tokens) if request.sampling.needs_history else ()
            sampling_metadata = SamplingMetadata(
                sampling=request.sampling,
                prompt_length=len(request.prompt),
                position=length,
                history=history,
            )
        logprob_targets: tuple[int, ...] = ()
        if sequence.needs_prompt_logprobs:
            logprob_targets = request.prompt[start + 1 : end + 1]
        known_tokens = sequence.tokens[start:end]
        scheduled = ScheduledSequence(
            request_id=request.id,
            start=start,
            tokens=(*known_tokens, *draft_tokens) if known_tokens else (PLACEHOLDER,),
            tables=tables,
            sampling_metadata=sampling_metadata,
            logprob_targets=logprob_targets,
            num_top_prompt_logprobs=request.sampling.prompt_logprobs or 0,
            num_draft_tokens=len(draft_tokens),
            speculation=sequence.speculation,
            is_reply=start >= len(request.prompt),
        )
        step.add(scheduled)

    def _choose_draft_tokens(self, sequence: Sequence, budget: int) -> abc.Sequence[int]:
        """Gives draft tokens only the budget and the pages that no other sequence needs."""
        if sequence.speculation is None or sequence.num_unscheduled_tokens != 1:
            return ()
        draft_tokens = sequence.speculation.worth_verifying(batch_size=len(self.running))
        tokens_still_wanted = sequence.request.sampling.max_tokens - sequence.num_output_tokens - 1
        unneeded_budget = budget - len(self.running)
        most = min(tokens_still_wanted, unneeded_budget, self.cache.page_tokens)
        if most <= 0 or not draft_tokens:
            return ()
        draft_tokens = draft_tokens[:most]
        is_above_watermark = all(pool.available > self._watermark() for pool in self.cache.pools)
        if is_above_watermark and self.cache.grow(sequence, len(draft_tokens)):
            return draft_tokens
        return ()

    # When pages run out, sequences are preempted, and computed again later.

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempts until this sequence can grow: further choices first, and then the youngest.

        Returns False if the sequence has to wait, as it does if it would be the next victim itself.
        """
        if sequence.num_unscheduled_tokens == 0:
            # Do not preempt for a placeholder token: the request may stop before it is needed.
            return self.cache.grow(sequence)
        while not self.cache.grow(sequence):
            if self.cache.is_shut_out(sequence):
                self._preempt(sequence)
                return False
            further_choice = fairness.choice_to_preempt(self.running.values())
            if further_choice:
                if further_choice is sequence or not self._preempt_further_choice():
                    return False
                continue
            youngest = next(reversed(self.running.values()))
            # Preempting frees no page that a step holds, so wait for the step in flight first.
            if youngest is sequence or self._steps_in_flight:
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
        if victim.request.id in self.running:
            self._preempt(victim)

    def _preempt(self, sequence: Sequence) -> None:
        """Frees a sequence's pages, and puts it at the head of the waiting ones."""
        del self.running[sequence.request.id]
        if sequence is self._pending_preemption:
            self._pending_preemption = None
        self.cache.free(sequence)
        self.waiting = {sequence.request.id: sequence} | self.waiting
        self.preemptions += 1

    # A step completes.

    def complete(self, batch: ScheduledBatch, results: StepResults) -> list[Output]:
        """Takes in the results of the oldest step in flight. Returns the outputs for routers."""
        self._steps_in_flight -= 1
        for connector in self.connectors:
            connector.step_computed(batch)

        outputs: list[Output] = []
        for scheduled in batch:
            # A sequence that has been cancelled or has finished in the meantime is gone.
            if sequence := self.running.get(scheduled.request_id):
                outputs += self._update(sequence, scheduled, results)
            self.cache.release_tables(scheduled.tables)

        for connector in self.connectors:
            outputs = [output for output in outputs if not connector.take_output(output)]
        return outputs

    def _update(
        self, sequence: Sequence, scheduled: ScheduledSequence, results: StepResults
    ) -> list[Output]:
        tokens = results.tokens[scheduled.request_id] if scheduled.wanted_rows else ()
        if scheduled.num_draft_tokens:
            outputs = self._append_accepted(sequence, scheduled, tokens)
        else:
            outputs = self._append_sampled(sequence, scheduled, tokens)
        if sequence.speculation and scheduled.samples:
            sequence.speculation.replace_proposal(results.proposals.get(scheduled.request_id, ()))
        return outputs

    def _append_sampled(
        self, sequence: Sequence, scheduled: ScheduledSequence, tokens: abc.Sequence[Token | None]
    ) -> list[Output]:
        prompt_end = min(scheduled.end, len(sequence.request.prompt))
        self.prompt_tokens_computed += max(0, prompt_end - scheduled.start)
        self.cache.advance(sequence, scheduled.end, scheduled.tables)
        if scheduled.logprob_targets:
            sequence.prompt_logprobs += filter(None, tokens[: len(scheduled.logprob_targets)])
        if not scheduled.samples:
            return []
        token = tokens[-1]
        if token and sequence.needs_prompt_logprobs:
            token = _with_prompt_logprobs(sequence, token)
        return [self._append(sequence, token)]

    def _append_accepted(
        self, sequence: Sequence, scheduled: ScheduledSequence, tokens: abc.Sequence[Token | None]
    ) -> list[Output]:
        """Appends the accepted draft tokens, and the token that was sampled after them.

        The KV of a rejected draft token stays beyond the computed count, and is overwritten.
        """
        outputs: list[Output] = []
        for num_computed_tokens, token in enumerate(tokens, start=scheduled.start + 1):
            sequence.num_scheduled_tokens = num_computed_tokens
            self.cache.advance(sequence, num_computed_tokens, scheduled.tables)
            outputs.append(self._append(sequence, token))
            if outputs[-1].finish:
                break
        self.drafted_tokens += scheduled.num_draft_tokens
        self.accepted_tokens += len(outputs) - 1
        return outputs

    def _append(self, sequence: Sequence, token: Token | None) -> Output:
        if token is not None:
            sequence.tokens.append(token.id)
        finish = _finish_reason(sequence, token)
        if finish:
            self.cancel(sequence.request.id)
        return Output(sequence.request.id, token, finish, sequence.num_cached_tokens or 0)


def _finish_reason(sequence: Sequence, last_token: Token | None) -> Finish | None:
    sampling = sequence.request.sampling
    if last_token is None:
        return Finish.NOT_FINITE
    if last_token.id in sampling.stop_token_ids:
        return Finish.STOP
    if sequence.num_output_tokens >= sampling.max_tokens:
        return Finish.LENGTH
    return None


def _with_prompt_logprobs(sequence: Sequence, first_token: Token) -> Token | None:
    """Attaches the prompt's logprobs. Returns None if any row's logits were not finite."""
    prompt_logprobs = tuple(sequence.prompt_logprobs)
    sequence.prompt_logprobs = []
    if len(prompt_logprobs) != len(sequence.tokens) - 1:
        return None
    return replace(first_token, prompt=prompt_logprobs)

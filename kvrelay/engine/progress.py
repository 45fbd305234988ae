"""Takes in a step's results: advances its sequences, and turns their new tokens into outputs."""

from collections.abc import Callable
from dataclasses import replace

from kvrelay.engine.batch import NO_TOKEN, ScheduledBatch, ScheduledSequence, StepResults
from kvrelay.engine.cache.kv_cache import KvCache
from kvrelay.engine.request import Finish, Output, StepOutputs, Token
from kvrelay.engine.sequence import NO_SLOT, Sequence
from kvrelay.engine.spec_decode.proposer import verify


class Progress:
    def __init__(self, cache: KvCache, finish: Callable[[str], None]) -> None:
        """`finish` is called with the id of each request that has had its last token."""
        self.prompt_tokens_computed = 0
        self.drafted_tokens = 0
        self.accepted_tokens = 0
        self._cache = cache
        self._finish = finish

    def take_results(self, batch: ScheduledBatch, results: StepResults) -> StepOutputs:
        outputs = StepOutputs()
        for scheduled in batch:
            sequence = scheduled.sequence
            if sequence.slot == NO_SLOT:
                continue  # It has been cancelled or has finished in the meantime.
            if scheduled.is_decode:
                computed = sequence.num_computed_tokens + 1
                self._cache.advance(sequence, computed, scheduled.written_states)
                self._take_row(sequence, results, scheduled.first_row, outputs)
            elif scheduled.draft_tokens:
                self._complete_drafts(scheduled, results, outputs)
            else:
                self._complete_tokens(scheduled, results, outputs)
            if sequence.speculation and scheduled.samples:
                sequence.speculation.replace_proposal(results.proposals.get(sequence.slot, ()))
        return outputs

    def _complete_tokens(
        self, scheduled: ScheduledSequence, results: StepResults, outputs: StepOutputs
    ) -> None:
        sequence = scheduled.sequence
        start = sequence.num_computed_tokens
        end = start + scheduled.end - scheduled.start
        prompt_length = sequence.prompt_length
        if start < prompt_length and not sequence.request.is_replay:
            self.prompt_tokens_computed += min(end, prompt_length) - start
        self._cache.advance(sequence, end, scheduled.written_states)

        sampled_row = scheduled.first_row + len(scheduled.logprob_targets)
        if scheduled.logprob_targets:
            prompt_rows = range(scheduled.first_row, sampled_row)
            sequence.prompt_logprobs += filter(None, map(results.token, prompt_rows))
        if scheduled.samples:
            self._take_row(sequence, results, sampled_row, outputs)

    def _complete_drafts(
        self, scheduled: ScheduledSequence, results: StepResults, outputs: StepOutputs
    ) -> None:
        """Appends the accepted draft tokens, and the token that was sampled after them.

        The KV of a rejected draft token stays beyond the computed count, and is overwritten.
        """
        sequence = scheduled.sequence
        num_drafts = len(scheduled.draft_tokens)
        first_row = scheduled.first_row
        sampled = results.token_ids[first_row : first_row + 1 + num_drafts]
        num_accepted = len(verify(scheduled.draft_tokens, sampled, sequence.stop_token_ids)) - 1
        self.drafted_tokens += num_drafts
        self.accepted_tokens += num_accepted
        sequence.num_scheduled_tokens -= num_drafts - num_accepted
        for row in range(first_row, first_row + 1 + num_accepted):
            self._cache.advance(sequence, sequence.num_computed_tokens + 1)
            self._take_row(sequence, results, row, outputs)

    def _take_row(
        self, sequence: Sequence, results: StepResults, row: int, outputs: StepOutputs
    ) -> None:
        """Appends a sampled row's token to its sequence, and to the outputs."""
        token_id = results.token_ids[row]
        is_plain = (
            sequence.has_output
            and not sequence.wants_logprobs
            and _finish_reason(sequence, token_id, len(sequence.tokens) + 1) is None
        )
        if is_plain:
            sequence.tokens.append(token_id)
            outputs.request_ids.append(sequence.request_id)
            outputs.token_ids.append(token_id)
            return
        token = results.token(row)
        if token and sequence.needs_prompt_logprobs:
            token = _with_prompt_logprobs(sequence, token)
        outputs.detailed.append(self.append(sequence, token))

    def append(self, sequence: Sequence, token: Token | None) -> Output:
        """Gives a sequence its next token, and finishes it if that is its last."""
        sequence.has_output = True
        if token:
            sequence.tokens.append(token.id)
        finish = _finish_reason(sequence, token.id if token else NO_TOKEN, len(sequence.tokens))
        if finish:
            self._finish(sequence.request_id)
        return Output(sequence.request_id, token, finish, sequence.num_cached_tokens or 0)


def _finish_reason(sequence: Sequence, token_id: int, length: int) -> Finish | None:
    """Says why a request ends with this token, which brings its sequence to `length`."""
    if token_id == NO_TOKEN:
        return Finish.NOT_FINITE
    if token_id in sequence.stop_token_ids:
        return Finish.STOP
    if length >= sequence.max_length:
        return Finish.LENGTH
    return None


def _with_prompt_logprobs(sequence: Sequence, first_token: Token) -> Token | None:
    """Attaches the prompt's logprobs. Returns None if any row's logits were not finite."""
    prompt_logprobs = tuple(sequence.prompt_logprobs)
    sequence.prompt_logprobs = []
    if len(prompt_logprobs) != len(sequence.tokens) - 1:
        return None
    return replace(first_token, prompt=prompt_logprobs)

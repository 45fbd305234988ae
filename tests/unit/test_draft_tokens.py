"""Proposing draft tokens, deciding how many are worth a row, and verifying them."""

import random

import pytest

from kvrelay.config.speculation import read_ngram_config
from kvrelay.engine.batch import NO_TOKEN
from kvrelay.engine.spec_decode.ngram import NgramConfig, NgramProposer
from kvrelay.engine.spec_decode.proposer import Speculation, verify


class History:
    def __init__(self):
        self.tokens = []


def drafts_along(tokens, streams=1):
    """Returns the draft tokens that would be scheduled after each token but the last."""
    proposer = NgramProposer(NgramConfig(5, 4, 2))
    history = History()
    speculation = Speculation(history.tokens)
    drafts = []
    for token in tokens[:-1]:
        history.tokens.append(token)
        speculation.replace_proposal(proposer.propose(history, proposer.max_draft_tokens))
        drafts.append(speculation.worth_verifying(batch_size=streams, follows_step=False))
    return drafts


@pytest.mark.parametrize(
    ("sampled", "stop_token_ids", "kept"),
    [
        ([1, 2, 3], [], 3),
        ([1, 9, 3], [], 2),
        ([9, 2, 3], [], 1),
        ([1, NO_TOKEN, 3], [], 2),
        ([1, 2, 3], [1], 1),
    ],
)
def test_verifying_reads_no_row_after_a_rejection_or_a_stop(sampled, stop_token_ids, kept):
    unread = iter(sampled)
    assert verify([1, 2], unread, frozenset(stop_token_ids)) == sampled[:kept]
    assert list(unread) == sampled[kept:]


def test_a_copy_is_drafted_and_noise_soon_is_not():
    original = list(range(50))
    assert drafts_along(original * 2)[70] == [21, 22, 23, 24, 25]
    noise = random.Random(0).choices(range(8), k=1000)
    assert sum(map(len, drafts_along(noise))) < 500
    assert sum(map(len, drafts_along(noise, streams=16))) < 20


def test_the_config_is_read_as_vllm_spells_it():
    assert read_ngram_config('{"model": "ngram", "prompt_lookup_min": 6}') == NgramConfig(5, 6, 6)
    assert read_ngram_config('{"method": "ngram", "prompt_lookup_max": 1}') == NgramConfig(5, 1, 1)
    for text, message in (
        ("ngram", "a JSON object"),
        ('{"method": "eagle"}', "only method is ngram"),
        ('{"method": "ngram", "num_speculative_tokens": "5"}', "whole number"),
        ('{"method": "ngram", "depth": 5}', "depth is not one of"),
    ):
        with pytest.raises(ValueError, match=message):
            read_ngram_config(text)

import numpy as np
import pytest
import torch
import transformers

from kvrelay.engine.request import Sampling
from kvrelay.engine.sampling.metadata import SamplingMetadata
from kvrelay.engine.sampling.sampler import sample, uniform

LOGITS = np.random.default_rng(0).normal(scale=1.5, size=24).astype(np.float32)


def pick(logits, prompt=(0,), generated=(), **fields):
    history = (*prompt, *generated)
    metadata = SamplingMetadata(
        Sampling(max_tokens=99, **fields), len(prompt), len(history), history
    )
    return sample(np.asarray(logits, np.float32), metadata)


@pytest.mark.parametrize(
    ("fields", "processors"),
    [
        ({}, []),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [transformers.TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        (
            {"top_k": 8, "top_p": 0.8},
            [transformers.TopKLogitsWarper(8), transformers.TopPLogitsWarper(0.8)],
        ),
        ({"repetition_penalty": 3.0}, [transformers.RepetitionPenaltyLogitsProcessor(3.0)]),
    ],
)
def test_tokens_follow_the_distribution_that_transformers_gives(fields, processors):
    prompt = tuple(range(0, 24, 2))
    scores = torch.tensor(LOGITS)[None] / 0.8
    for processor in processors:
        scores = processor(torch.tensor([prompt]), scores)
    expected = scores.softmax(-1)[0].numpy()
    drawn = [pick(LOGITS, prompt, seed=s, temperature=0.8, **fields).id for s in range(4000)]
    shares = np.bincount(drawn, minlength=24) / len(drawn)
    assert not shares[expected == 0].any()
    np.testing.assert_allclose(shares, expected, atol=0.025)


def test_randomness_is_uniform_over_positions_and_unrelated_between_seeds():
    first, second = ([uniform(seed, at) for at in range(4000)] for seed in (1, 2))
    np.testing.assert_allclose(np.sort(first), np.linspace(0, 1, 4000), atol=0.03)
    assert not set(first) & set(second)
    assert 0 <= uniform(-(2**63), 0) < 1


def test_presence_and_frequency_count_only_generated_tokens():
    logits = [1.0, 0.5, 0.0]
    assert pick(logits, prompt=(0, 0), presence_penalty=2, frequency_penalty=2).id == 0
    assert pick(logits, generated=(0, 0), presence_penalty=0.4).id == 0
    assert pick(logits, generated=(0,), presence_penalty=0.6).id == 1
    assert pick(logits, generated=(0,), frequency_penalty=0.4).id == 0
    assert pick(logits, generated=(0, 0), frequency_penalty=0.4).id == 1


def test_min_tokens_holds_back_stop_tokens_even_against_a_bias():
    fields = {"min_tokens": 2, "stop_token_ids": frozenset([2]), "logit_bias": ((2, 100.0),)}
    assert pick([1, 0, 0], generated=(1,), **fields).id == 0
    assert pick([1, 0, 0], generated=(1, 1), **fields).id == 2


def test_logprobs_are_the_models_own():
    token = pick(LOGITS, logprobs=3, temperature=0.3, logit_bias=((7, 100.0),))
    expected = torch.tensor(LOGITS).log_softmax(-1)
    assert (token.id, token.logprob) == (7, pytest.approx(expected[7].item(), abs=1e-6))
    assert [i for i, _ in token.top] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_logits_that_are_not_numbers_give_no_token(bad):
    assert pick([0, bad, 1]) is None

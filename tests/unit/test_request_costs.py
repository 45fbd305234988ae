"""What a request's lists and choices cost the steps, the wire and the router."""

import random
import sys

import numpy as np
import pytest

from kvrelay.engine.sampling.masks import Masks
from kvrelay.engine.sampling.metadata import SamplingMetadata
from kvrelay.engine.sampling.sampler import sample
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import generation_pb2
from kvrelay.services.worker.wire import decode_request
from kvrelay.text.stops import StopMatcher
from support.frontend import check_request, served_model
from support.tiny import byte_tokenizer

VOCAB_SIZE = 20_000


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"<{index}>" for index in range(258, VOCAB_SIZE)])
    return tokenizer


@pytest.fixture(scope="module")
def model(tokenizer):
    return served_model(tokenizer=tokenizer)


@pytest.fixture(scope="module")
def masks():
    return Masks(byte_tokenizer().to_str(), VOCAB_SIZE, [257])


def sent_to_worker(model, **sampling):
    return check_request(model, text="Go", sampling=sampling).worker_request(0).SerializeToString()


def decoded_sampling(sent):
    return decode_request(generation_pb2.Request.FromString(sent)).sampling


def lines_run(work):
    """Counts trace events, which measure the time in Python independently of the machine."""
    count = 0

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    return count


def test_exactly_the_tokens_that_would_complete_a_bad_word_are_banned(model, masks, tokenizer):
    rng = random.Random(0)
    for _ in range(30):
        words = ["".join(rng.choices("ab", k=rng.choice([1, 2, 3, 5, 9, 70]))) for _ in range(4)]
        sampling = decoded_sampling(sent_to_worker(model, bad_words=words))
        reply = "".join(rng.choices("ab ", k=20)) + " " + words[0]
        history = tuple(tokenizer.encode("ab" + reply).ids)
        for length in range(len(reply) + 1):
            position = 2 + length  # The prompt is "ab".
            mask = masks.allowed(SamplingMetadata(sampling, 2, position, history[:position]))
            banned = set() if mask is None else set(np.flatnonzero(~mask))
            endings = [word[-1] for word in words if reply[:length].endswith(word[:-1])]
            assert banned == set(map(tokenizer.token_to_id, endings))


def test_exactly_the_allowed_ids_are_allowed(model, masks):
    for ids in ([0], [7, 8], [3, VOCAB_SIZE - 1]):
        sampling = decoded_sampling(sent_to_worker(model, allowed_token_ids=ids))
        mask = masks.allowed(SamplingMetadata(sampling, 1, 1, (5,)))
        assert (len(mask), np.flatnonzero(mask).tolist()) == (VOCAB_SIZE, ids)


def sampling_with_lists(count, chars):
    return {
        "bad_words": ["a" * (chars - 3) + f"{index:03}" for index in range(min(count, 128))],
        "stop": ["🙂" * (chars - 3) + f"{index:03}" for index in range(min(count, 64))],
        "allowed_token_ids": range(count),
        "logit_bias": dict.fromkeys(range(min(count, 1024)), 1.0),
        "stop_token_ids": range(1000, 1000 + min(count, 1024)),
        "min_tokens": 4000,
    }


def test_the_longest_lists_cost_a_choice_what_short_ones_do(model, masks, tokenizer):
    history = (tokenizer.token_to_id("a"),) * 2000
    logits = np.zeros(VOCAB_SIZE, np.float32)

    def lines_of_a_choice(sent):
        def choice():
            metadata = SamplingMetadata(decoded_sampling(sent), 1, len(history), history)
            assert sample(logits, metadata, masks.allowed(metadata))

        choice()  # The first choice fills the caches that its siblings share.
        return lines_run(choice)

    longest = sent_to_worker(model, **sampling_with_lists(16_384, 1024))
    assert len(longest) < 24 << 10
    assert lines_of_a_choice(longest) == lines_of_a_choice(
        sent_to_worker(model, **sampling_with_lists(1, 4))
    )


def test_many_stop_strings_cost_a_choice_what_one_does():
    def lines_of_a_choice(stops):
        def choice():
            matcher = StopMatcher(stops)
            for _ in range(500):
                matcher.push("aaaa")
            return matcher

        first_choice = choice()
        assert first_choice.flush() == "a" * 1000
        return lines_run(choice)

    many = ["a" * 1000 + f"{index:02}" for index in range(64)]
    assert lines_of_a_choice(many) < 2 * lines_of_a_choice(many[:1])


def max_tokens_of(model, streamed=False, prompts=1, **sampling):
    fields = {"prompts": {"prompts": [{"text": "Go"}] * prompts}, "few_messages": not streamed}
    checked = check_request(model, 100_000, sampling=sampling, **fields)
    (max_tokens,) = {prompt.first_choice.sampling.max_tokens for prompt in checked.prompts}
    return max_tokens


@pytest.mark.parametrize(
    ("shape", "most", "limit"),
    [
        ({"n": 128, "logprobs": 20}, 390, "1048576 logprobs"),
        ({"n": 64, "logprobs": 0}, 16_384, "1048576 logprobs"),
        ({"n": 128}, 32_768, "4194304 tokens"),
        ({"n": 4, "prompts": 256}, 4096, "4194304 tokens"),
    ],
)
def test_a_reply_that_is_not_streamed_is_bounded_over_all_choices(model, shape, most, limit):
    assert max_tokens_of(model, **shape) == most
    assert max_tokens_of(model, max_tokens=most, **shape) == most
    for param in ("max_tokens", "min_tokens"):
        with pytest.raises(RequestError, match=f"{limit}.*Stream the reply") as refusal:
            max_tokens_of(model, **{param: most + 1}, **shape)
        assert refusal.value.param == param
    assert max_tokens_of(model, streamed=True, **shape) == 99_998


def test_an_ordinary_reply_may_fill_the_context(model):
    assert max_tokens_of(model, n=2, logprobs=4) == 99_998

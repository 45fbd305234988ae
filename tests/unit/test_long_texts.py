"""A long text gets the ids of the whole text, a window at a time."""

import asyncio
import functools
import itertools
import json
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors
from tokenizers.trainers import BpeTrainer

from kvrelay.config.api import RouterApiOptions
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits, tokenizing
from kvrelay.text import encoder
from kvrelay.text.control_tokens import ControlTokenEscaper
from kvrelay.text.tiktoken_ranks import KIMI_PATTERN
from kvrelay.text.vocabulary import Vocabulary
from support.frontend import check_request, served_model

PARTS = [
    " the",
    "The",
    "A",
    "a",
    "ab",
    "'ll",
    " ",
    "\n",
    "\t",
    "1",
    "23",
    "!",
    "世",
    "🙂",
    "e\u0301",
]
MARKERS = ["<s>", "<left>", "<right>", "<whole>"]
ESCAPED_TEXTS = 4  # Each has every marker dozens of times, and spans many windows.


def split_by(pattern):
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated")]
    return pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])


SPACES = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
KINDS = {
    "gpt2": (None, pre_tokenizers.ByteLevel(add_prefix_space=True)),
    "kimi": (normalizers.NFC(), split_by(KIMI_PATTERN)),
    "llama2": (SPACES, None),
    "metaspace": (None, pre_tokenizers.Metaspace(prepend_scheme="first", split=False)),
}


def random_text(rng, parts, longest_run):
    runs = [1] * 30 + [2, 3, 7, longest_run]
    return "".join(rng.choice(parts) * rng.randint(1, rng.choice(runs)) for _ in range(600))


def trained(kind):
    """Returns a tokenizer whose merges cross the edges of words, so a wrong cut gives wrong ids."""
    return Tokenizer.from_str(trained_json(kind))


@functools.cache
def trained_json(kind):
    normalizer, splitter = KINDS[kind]
    is_byte_level = kind in ("gpt2", "kimi")
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = (
        pre_tokenizers.ByteLevel(use_regex=False) if is_byte_level else splitter
    )
    texts = [random_text(random.Random(seed), PARTS, 9) for seed in range(20)]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    tokenizer.pre_tokenizer = splitter
    flags = [{}, {"lstrip": True}, {"rstrip": True}, {"single_word": True}]
    for marker, marker_flags in zip(MARKERS, flags, strict=True):
        tokenizer.add_special_tokens([AddedToken(marker, **marker_flags)])
    start = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.Sequence(
        [
            processors.ByteLevel(trim_offsets=kind == "gpt2"),
            processors.TemplateProcessing("<s> $A <s> <s>", special_tokens=start),
        ]
    )
    return tokenizer.to_str()


@pytest.mark.parametrize("kind", KINDS)
def test_windows_join_up_to_the_ids_of_the_whole_text(kind, monkeypatch):
    tokenizer = trained(kind)
    vocabulary = Vocabulary(tokenizer.to_str())
    escaper = ControlTokenEscaper(vocabulary, "")
    without_specials = Tokenizer.from_str(tokenizer.to_str())
    without_specials.encode_special_tokens = True
    monkeypatch.setattr(encoder, "WINDOW_CHARS", 500)
    monkeypatch.setattr(encoder, "_LONG_WINDOW_BYTES", 1500)
    joins = 0
    for seed in range(16):
        text = random_text(random.Random(seed), PARTS + MARKERS, 1200)
        special = seed % 2 == 0
        windows = list(vocabulary.encoder.encode_by_window(text, add_special_tokens=special))
        expected = tokenizer.encode(text, add_special_tokens=special).ids
        assert list(itertools.chain(*windows)) == expected, seed
        if seed < ESCAPED_TEXTS:
            escaped_ids = escaper.encode(escaper.escape(text), add_special_tokens=True)
            assert escaped_ids == without_specials.encode(text).ids, seed
        joins += len(windows) - 3
    assert joins > 160


def test_the_real_tokenizer_gives_the_ids_of_the_whole_text(real_folder):
    tokenizer = Tokenizer.from_file(str(real_folder / "tokenizer.json"))
    text = (
        (real_folder / "tokenizer.json").read_text()[:200_000] + "🙂" * 50_000 + " The end." * 9999
    )
    ours = Vocabulary(tokenizer.to_str()).encode(text, add_special_tokens=True)
    assert ours == tokenizer.encode(text).ids


@pytest.mark.slow
@pytest.mark.parametrize(
    ("unit", "run_bytes"),
    [
        ("世界", 510_000),  # The window grows to its limit of 512 KiB.
        # These are beyond 128 KiB, from where a window is kept in its compact form.
        ("ACGT", 140_000),
        ("1234567", 140_000),
    ],
)
def test_a_long_run_without_a_break_gets_the_ids_of_the_whole_text(unit, run_bytes):
    tokenizer = trained("gpt2")
    run = unit * (run_bytes // len(unit.encode()))
    text = "The start. " * 2000 + run + " The end." * 3000
    assert tokenize(served_model(tokenizer=tokenizer), text=text).token_ids == (
        tokenizer.encode(text).ids
    )


def test_a_truncated_prompt_is_the_end_of_the_whole_texts_ids():
    """Digits go in threes from the start of their run, which is far before what is kept."""
    tokenizer = trained("kimi")
    model = served_model(tokenizer=tokenizer)
    for length in (40_000, 40_001, 40_002):
        text = ("123" * length)[:length]
        request = check_request(model, 16, text=text, truncate_prompt_tokens=8).worker_request(0)
        assert request.prompt == tokenizer.encode(text).ids[-8:]


def tokenize(model, **fields):
    request = inference_pb2.TokenizeRequest(**fields)
    return asyncio.run(tokenizing.tokenize(request, model, 8192, RouterApiOptions()))


def user(content):
    return {"messages": [{"role": "user", "content": content}]}


@pytest.mark.slow
def test_what_would_take_too_much_memory_is_refused_by_name():
    tokenizer = trained("gpt2")
    tokenizer.add_tokens(["long" * 100])
    long_id = tokenizer.token_to_id("long" * 100)
    model = served_model(tokenizer=tokenizer)
    with pytest.raises(RequestError, match="524288 bytes without a break"):
        tokenize(model, text="b" * 600_000)
    with pytest.raises(RequestError, match=r"more than 524288 tokens.* spellings"):
        tokenize(model, text="#b" * 300_000, return_spellings=True)
    with pytest.raises(RequestError, match="more than 65536 control tokens"):
        tokenize(model, chat=user("<s>" * 70_000))
    with pytest.raises(RequestError, match=f"the limit is {limits.CHAT_BYTES}"):
        tokenize(model, chat=user("b" * limits.CHAT_BYTES))
    call = {"name": "f", "arguments": json.dumps([[]] * 200_000)}
    with pytest.raises(RequestError, match="commas and brackets in tool calls"):
        tokenize(model, chat={"messages": [{"role": "assistant", "tool_calls": [call]}]})
    nested = '{"a":' + "[" * 150 + "0," * 20_000 + "0" + "]" * 150 + "}"
    indenting = served_model("{{ a | tojson(indent=4) }}{{ messages }}")
    with pytest.raises(RequestError, match="the limit for a chat is 8388608 characters"):
        tokenize(indenting, chat=user("b") | {"template_kwargs_json": nested})
    with pytest.raises(RequestError, match="40000000 bytes of text"):
        request = inference_pb2.DetokenizeRequest(token_ids=[long_id] * 100_000)
        asyncio.run(tokenizing.detokenize(request, model))
    with pytest.raises(RequestError, match="The size of echo"):
        check_request(model, token_ids={"ids": [long_id] * 1000}, echo=True, sampling={"n": 128})


@pytest.mark.parametrize("text", ["b" * 600_000, "b " * 150_000], ids=["unbroken", "words"])
def test_a_text_beyond_the_context_is_refused_as_such(text):
    with pytest.raises(RequestError, match="maximum context length is 100000") as refusal:
        check_request(served_model(), 100_000, text=text)
    assert refusal.value.code == "context_length_exceeded"

"""The parser of gpt-oss's replies."""

import random

import pytest

from kvrelay.text import harmony
from kvrelay.text.harmony import ExpectedMessages, HarmonyParser
from kvrelay.text.parts import Arguments, CallEnd, CallStart, Reasoning, Text
from kvrelay.text.reply_parser import ReplyParser
from kvrelay.text.stops import StopMatcher
from support.replies import SCHEMAS, Message, check_contract, parts_of, split, stream

NEXT = "<|end|><|start|>assistant"
THINK = "<|channel|>analysis<|message|>"
ANSWER = "<|channel|>final<|message|>"
REMARK = "<|channel|>commentary<|message|>"
CALL = "<|channel|>commentary to=functions.now <|constrain|>json<|message|>"
MENTION = f"See <|start|>assistant and {NEXT} or <|start|>assistant<|channel|>final in it."
NOW = ("now", {})


def parse(deltas, *, cut_off=False, schemas=SCHEMAS, **expected):
    splitter = HarmonyParser(ExpectedMessages(**expected), schemas)
    parser = ReplyParser(splitter, None, StopMatcher([]))
    return Message.of(stream(parser, list(deltas), cut_off=cut_off))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THINK}a{NEXT}{ANSWER}b", ("a", "b", [])),
        (f"{THINK}a{NEXT}{THINK}b{NEXT}{REMARK}c{NEXT}{ANSWER}d<|return|>", ("a\nb", "c\nd", [])),
        (f"{THINK}a{NEXT}{REMARK}b{NEXT}{CALL}{{}}", ("a", "b", [NOW])),
        (" to=functions.now<|channel|>commentary json<|message|>{}<|call|>", ("", "", [NOW])),
        ("<|channel|>analysis to=now<|message|>", ("", "", [NOW])),
        (f'{CALL}{{"a": "<|end|>"}}', ("", "", [("now", {"a": "<|end|>"})])),
        # A broken call costs its neighbours nothing.
        (
            f'{CALL}{{}}{NEXT}{CALL}{{"a": "5" x"}}{NEXT}{CALL}{{}}',
            ("", '{"a": "5" x"}', [NOW] * 2),
        ),
        # No client has offered the model's own tools.
        ("<|channel|>analysis to=python code<|message|>print(1)", ("print(1)", "", [])),
        (f"{ANSWER}Write <|end|> or <|channel|>.", ("", "Write <|end|> or <|channel|>.", [])),
        # A message's start counts only if a header follows.
        (f"{ANSWER}{MENTION}", ("", MENTION, [])),
        (f"{ANSWER}It ends with <|start|>assistant", ("", "It ends with <|start|>assistant", [])),
        (f"{THINK}{MENTION}{NEXT}{ANSWER}b", (MENTION, "b", [])),
        (f'{CALL}{{"a": "{MENTION}"}}', ("", "", [("now", {"a": MENTION})])),
        (f"{THINK}a<|end|>\n<|start|>assistant{ANSWER}b", ("a", "b", [])),
        # The model leaves out parts of a header.
        (f"{THINK}a<|start|>assistant{ANSWER}b", ("a", "b", [])),
        (f"{THINK}a<|end|>{ANSWER}b", ("a", "b", [])),
        (f"{THINK}a{NEXT}<|channel|>final It is 4.", ("a", "It is 4.", [])),
        (f"<|channel|>analysis So.{NEXT}{ANSWER}b", ("So.", "b", [])),
        (f"{THINK}a{CALL}{{}}", ("a", "", [NOW])),
        (f"{THINK}a{NEXT}{CALL.removesuffix('<|message|>')}{{}}", ("a", "", [NOW])),
        (f"{ANSWER}Write {CALL}{{}}", ("", f"Write {CALL}{{}}", [])),
        ("<|channel|>final " + "b" * 2000, ("", "b" * 2000, [])),
        (" to be or not", ("", " to be or not", [])),
    ],
    ids=lambda value: "" if isinstance(value, tuple) else value[-40:],
)
def test_messages_are_sorted_by_channel_and_recipient(text, expected):
    assert parse([text]) == parse(text) == expected


def test_a_reply_that_is_cut_off_shows_no_header_and_no_unfinished_call():
    pieces = [THINK, "a", "<|end|>", "<|start|>", "assistant", CALL, '{"a"', ": 1}"]
    results = [parse(pieces[:end], cut_off=True) for end in range(2, len(pieces) + 1)]
    assert results == [("a", "", [])] * 5 + [("a", '{"a"', []), ("a", "", [("now", {"a": 1})])]


def test_messages_come_in_the_order_in_which_they_were_written():
    text = f"{REMARK}a{NEXT}{THINK}b{NEXT}{CALL}oops{NEXT}{THINK}c"
    assert parts_of(text, "openai") == [
        Text("a"),
        Reasoning("b"),
        CallStart("now"),
        Arguments("{"),
        CallEnd(is_broken=True, malformed_text="oops", source="oops"),
        Reasoning("\nc"),
    ]


def test_stop_strings_apply_to_neither_the_analysis_nor_a_header():
    text = f"{THINK}a END b{NEXT}{ANSWER}c END d{NEXT}{THINK}e"
    stops = ["END", "final", "<|end|>"]
    for deltas in (text, list(text)):
        assert parts_of(deltas, "openai", stops=stops) == [Reasoning("a END b"), Text("c ")]


def test_a_call_is_content_if_no_tool_may_be_called():
    assert parse(f"{CALL}{{}}", schemas=None) == ("", "{}", [])


def test_the_analysis_is_dropped_without_a_reasoning_parser():
    assert parse(f"{THINK}a{NEXT}{ANSWER}b", returns_analysis=False) == ("", "b", [])


@pytest.mark.parametrize(
    ("prompt_end", "expected"),
    [("", ("", "a\nb", [])), (THINK + "So", ("a", "b", [])), (ANSWER, ("", "a\nb", []))],
)
def test_a_reply_continues_the_message_that_the_prompt_leaves_open(prompt_end, expected):
    channel = harmony.open_channel(f"<|start|>user<|message|>Hi{NEXT}{prompt_end}")
    assert bool(channel) == bool(prompt_end)
    assert parse(f"a{NEXT}{ANSWER}b", open_channel=channel) == expected


def test_any_split_of_any_text_parses_as_no_split():
    fragments = [NEXT, THINK, ANSWER, CALL, *harmony.MARKERS, "{}", " to=now", "a", "\n", "x" * 600]
    for seed in range(600):
        rng = random.Random(seed)
        chosen = rng.choices(fragments, k=rng.randrange(12))
        text = "".join(each[: rng.choice([None, None, rng.randrange(30)])] for each in chosen)
        options = {key: rng.random() < 0.3 for key in ("cut_off", "opened")}
        options["stops"] = rng.choice([(), ("a\n", "}a")])
        whole = parts_of(text, "openai", **options)
        check_contract(whole)
        for deltas in (list(text), split(text, rng.sample(range(10_000), 5))):
            assert parts_of(deltas, "openai", **options) == whole, seed

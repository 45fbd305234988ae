"""Reasoning parsers, stop strings beside them, and the choice of a model's parsers."""

import random

import pytest

from kvrelay.text import reasoning
from kvrelay.text.parts import Arguments, CallEnd, CallStart, Reasoning, Text
from kvrelay.text.tools import registry
from support.replies import DEEPSEEK_OPENER, WRITERS, check_contract, parse, parts_of, split

CALLS = [("get-weather", {"city": "Oslo"}), ("now", {})]


@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("\n<think>a</think>\n\nb\n", False, ("a", "b\n")),
        ("a</think>b<think>c</think>", True, ("a", "b<think>c</think>")),
        ("<think>a</think>b", True, ("a", "b")),
        (" b <think>a</think>", False, ("", " b <think>a</think>")),
        ("<think>a</thi", False, ("a</thi", "")),
        ("<thi", False, ("", "<thi")),
    ],
)
@pytest.mark.parametrize(
    "name", ["deepseek_r1", "deepseek_v3", "qwen3", "glm45", "kimi_k2", "minimax_m2"]
)
def test_reasoning_is_told_from_the_answer(name, text, opened, expected):
    assert parse(list(text), None, name, opened=opened)[:2] == expected


def test_the_reasoning_can_stay_in_the_content():
    answer = "a</think>\n\nb"
    for deltas in (answer, list(answer)):
        message = parse(deltas, None, "minimax_m2_append_think", opened=True)
        assert message == ("", "<think>" + answer, [])
    assert parse("", None, "minimax_m2_append_think", opened=True).content == "<think>"


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("gemma4", "<|channel>thought\na\n<channel|>b", ("a\n", "b")),
        ("gemma4", "<|channel>thought<channel|>b", ("", "b")),
        ("gemma4", "<|channel>though a<channel|>b", ("though a", "b")),
        ("gemma4", "thought\nb", ("", "thought\nb")),
        ("mistral", "[THINK]a[/THINK]b", ("a", "b")),
        ("mistral", "[1] is <think>", ("", "[1] is <think>")),
    ],
)
def test_other_markers_of_reasoning_are_known(name, text, expected):
    for cut in range(len(text)):
        assert parse([text[:cut], text[cut:]], None, name)[:2] == expected
    assert parse(list(text), None, name)[:2] == expected


def test_only_kimi_ends_its_reasoning_with_a_call():
    text = WRITERS["kimi"][1](CALLS)
    assert parse(f"<think>a{text}", "kimi_k2", "kimi_k2") == ("a", "", CALLS)
    text = WRITERS["hermes"][1](CALLS)
    assert parse(f"<think>{text}</think>", "hermes", "qwen3") == (text, "", [])


THOUGHT = "<|channel>thought\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"a{THOUGHT}b<channel|>\nc", ("b", "a\nc", [])),
        (f"{THOUGHT}a<channel|>{THOUGHT}b<channel|>c", ("a\nb", "c", [])),
        (f"a{THOUGHT}b<|tool_call>call:now{{}}<tool_call|>", ("b", "a", [("now", {})])),
        ("Write <|channel>thought first.", ("", "Write <|channel>thought first.", [])),
        (f'<|tool_call>call:now{{a:<|"|>{THOUGHT}<|"|>}}', ("", "", [("now", {"a": THOUGHT})])),
    ],
)
def test_gemma_may_think_anywhere_but_in_an_argument(text, expected):
    assert parse(text, "gemma4", "gemma4") == parse(list(text), "gemma4", "gemma4") == expected


def test_a_thought_inside_a_call_comes_after_the_call():
    text = f"<|tool_call>call:get-weather{{days:1,{THOUGHT}Hm.<channel|>city:Oslo}}<tool_call|>"
    assert parts_of(list(text), "gemma4", "gemma4") == [
        CallStart("get-weather"),
        Arguments('{"days": 1, "city": "Oslo"}'),
        CallEnd(),
        Reasoning("Hm."),
    ]


def test_any_split_of_gemmas_thoughts_parses_as_no_split():
    call = WRITERS["gemma4"][1](CALLS[:1])
    fragments = [THOUGHT, THOUGHT, "<channel|>", "<|channel>", '<|"|>', "a", "\n", "<|"]
    fragments += [call, call[:30], call[30:]]
    for seed in range(500):
        rng = random.Random(seed)
        text = "".join(rng.choices(fragments, k=rng.randrange(10)))
        options = {key: rng.random() < 0.3 for key in ("opened", "cut_off")}
        options["stops"] = rng.choice([(), ("a\n", "aa")])
        whole = parts_of(text, "gemma4", "gemma4", **options)
        check_contract(whole)
        for deltas in (list(text), split(text, rng.sample(range(10_000), 5))):
            assert parts_of(deltas, "gemma4", "gemma4", **options) == whole, seed


@pytest.mark.parametrize("name", sorted(reasoning.FORMATS.keys() - {"openai_gptoss"}))
def test_stop_strings_apply_to_the_answer_alone(name):
    format = reasoning.FORMATS[name]
    thought = f"{format.opener}{format.label}\nEND\n\nof it{format.closer}\n\n"
    stops = ["END", "\n\n", format.opener[:2], format.closer, format.closer[-2:], "itYes"]
    for deltas in (thought + "Yes.END No.", list(thought + "Yes.END No.")):
        parts = parts_of(deltas, None, name, stops=stops)
        if format.stays_in_content:
            assert parts == [Text(thought + "Yes.")]
        else:
            assert parts[0].text.lstrip() == "END\n\nof it"
            assert parts[1:] == [Text("Yes.")]


@pytest.mark.parametrize(
    ("model_type", "template", "tool_parser", "reasoning_parser"),
    [
        ("llama", "{{ messages }}", "", ""),
        ("qwen2", "tools <tool_call>", "hermes", ""),
        ("qwen3_next", "tools <tool_call> <think>", "hermes", "qwen3"),
        ("qwen3_moe", "tools <tool_call><function=", "qwen3_coder", ""),
        ("qwen3_5", "tools <tool_call><function=<think>", "qwen3_coder", "qwen3"),
        ("gpt_oss", "tools <|start|><|channel|><|message|>", "openai", "openai_gptoss"),
        ("gemma4", "tools <|tool_call><|channel><channel|>", "gemma4", "gemma4"),
        ("gemma3_text", "tools <start_function_call>", "functiongemma", ""),
        ("gemma3", "<start_of_turn>", "", ""),
        ("minimax_m2", "tools <minimax:tool_call><think>", "minimax_m2", "minimax_m2"),
        (
            "deepseek_v32",
            "tools \uff5cDSML\uff5c function_calls <think>",
            "deepseek_v32",
            "deepseek_v3",
        ),
        ("mistral3", "tools [TOOL_CALLS][THINK]", "mistral", "mistral"),
        ("phi3", "message['tools'] <|/tool|>", "phi4_mini_json", ""),
        ("qwen2", "</think>", "", "deepseek_r1"),
        ("glm4_moe", "tools <tool_call></arg_key>\n<arg_key></think>", "glm45", "glm45"),
        ("glm4_moe", "tools <arg_key></arg_key><arg_value></think>", "glm47", "glm45"),
        ("kimi_k2", "tools <|tool_calls_section_begin|><think>", "kimi_k2", "kimi_k2"),
        ("deepseek_v3", f"tools {DEEPSEEK_OPENER}", "deepseek_v3", ""),
        ("llama", "tools ipython '\"parameters\": '", "llama3_json", ""),
        ("llama4", "tools ipython <|python_start|> '\"parameters\": '", "llama4_json", ""),
        ("llama4", "tools ipython [func_name1(", "llama4_pythonic", ""),
    ],
)
def test_parsers_are_picked_from_the_model(model_type, template, tool_parser, reasoning_parser):
    assert registry.pick_format(model_type, template) == tool_parser
    assert reasoning.pick_format(model_type, template) == reasoning_parser

"""Chats in each family's format, from the model's files to the router's reply.

The expected prompts of the built-in templates are those of the publishers' own encoders.
"""

import base64
import json
import random
import re
from dataclasses import dataclass

import pytest
import tiktoken
from llguidance import LLMatcher, LLTokenizer

from kvrelay.config.api import TextOptions
from kvrelay.errors import RequestError, StartError
from kvrelay.proto.v1 import generation_pb2, inference_pb2, worker_pb2
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.output_processor import OutputProcessor
from kvrelay.text import harmony
from kvrelay.text.assets import read_assets
from kvrelay.text.parser_names import unknown_parser_causes
from kvrelay.text.tokenizer_files import read_tokenizer
from support.frontend import check_request, prompt_ids, served_model
from support.replies import DSML, WRITERS
from support.tiny import byte_tokenizer

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"name": "weather", "description": "Asks.", "parameters_json": json.dumps(SCHEMA)}]
LISTED_TOOL = json.dumps({"name": "weather", "description": "Asks.", "parameters": SCHEMA})
ARGUMENTS = {"city": "12"}
QUESTION = [{"role": "user", "content": "Rain?"}]
# The results come in another order than the calls, and one id is not in Mistral's style.
HISTORY = [
    {"role": "system", "content": "Help."},
    *QUESTION,
    {
        "role": "assistant",
        "reasoning": "Hm.",
        "tool_calls": [
            {"id": "a1b2c3d4e", "name": "weather", "arguments": '{"city": "Oslo"}'},
            {"id": "call_2", "name": "weather", "arguments": '{"days": 2}'},
        ],
    },
    {"role": "tool", "tool_call_id": "call_2", "content": "Wet."},
    {"role": "tool", "tool_call_id": "a1b2c3d4e", "content": "Dry."},
]
TEKKEN_PATTERN = r" ?\p{L}+|\p{N}|[^\s\p{L}\p{N}]+|\s+"
TEKKEN_RANKS = [bytes([byte]) for byte in range(256)] + [b"ai", b"in", b"Rai", b"Rain", b"unused"]
TEKKEN_CONTROLS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] "
    "[/TOOL_RESULTS] [TOOL_CALLS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"
).split()


def wide(text):
    """Spells DeepSeek's markers, whose bars and blanks are not ASCII."""
    return text.replace("|", "\uff5c").replace("_of_", "\u2581of\u2581")


def load(folder, **options):
    tokenizer_json = read_tokenizer(folder)
    assets = read_assets(folder, tokenizer_json, 400, TextOptions(**options))
    info = inference_pb2.ModelInfo(
        vocab_size=400,
        eos_token_ids=assets.eos_token_ids,
        tool_call_parser=assets.tool_call_parser,
        reasoning_parser=assets.reasoning_parser,
    )
    files = generation_pb2.TextFiles(
        tokenizer_json=tokenizer_json,
        chat_template=assets.chat_template,
        special_tokens=assets.special_tokens,
    )
    return ServedModel(worker_pb2.Description(model=info), files)


def save(folder, model_type, special=(), plain=(), template=""):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(list(special))
    tokenizer.add_tokens(list(plain))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings = {"eos_token": "<|end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def save_tekken(folder, version):
    content = {
        "config": {
            "pattern": TEKKEN_PATTERN,
            "default_vocab_size": 30 + len(TEKKEN_RANKS) - 1,
            "default_num_special_tokens": 30,
            "version": f"v{version}",
        },
        "vocab": [
            {"rank": rank, "token_bytes": base64.b64encode(token).decode()}
            for rank, token in enumerate(TEKKEN_RANKS)
        ],
    }
    if version > 7:
        controls = TEKKEN_CONTROLS + (["[THINK]", "[/THINK]"] if version >= 13 else [])
        listed = [{"rank": rank, "token_str": text} for rank, text in enumerate(controls)]
        content["special_tokens"] = listed
    (folder / "tekken.json").write_text(json.dumps(content))
    (folder / "config.json").write_text('{"model_type": "mistral3"}')
    return folder


def template_with(signs, turn):
    loop = "{% for m in messages %}" + turn + "{{ m.content }}{% endfor %}"
    return "{# " + signs + " #}{{ tools }}" + loop


def save_deepseek(folder):
    special = [wide("<|begin_of_sentence|>"), wide("<|end_of_sentence|>")]
    plain = [wide("<|User|>"), wide("<|Assistant|>"), DSML, "<think>", "</think>"]
    return save(folder, "deepseek_v32", special, plain)


def save_gemma4(folder):
    special = ["<|turn>", "<turn|>", "<|channel>", "<channel|>", '<|"|>', "<|tool_response>"]
    special += ["<|tool_call>", "<tool_call|>"]
    template = template_with(" ".join(special), "<|turn>") + "<|channel>thought\n<channel|>"
    return save(folder, "gemma4", special, template=template)


def save_minimax(folder):
    plain = ["]~b]", "<think>", "</think>", "<minimax:tool_call>", "</minimax:tool_call>"]
    template = template_with(" ".join(plain), "]~b]") + "<think>\n"
    return save(folder, "minimax_m2", plain=plain, template=template)


def save_qwen(folder):
    plain = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    template = template_with(" ".join(plain) + "<function=", "<|start|>") + "<think>\n"
    return save(folder, "qwen3_moe", plain=plain, template=template)


def save_harmony(folder):
    return save(folder, "gpt_oss", harmony.MARKERS)


@dataclass
class Family:
    save: object
    reasoning: str  # what the model writes for the reasoning "Hm."
    call: str
    end: str = "<|end|>"
    before_answer: str = ""


def call_in(key):
    return WRITERS[key][1]([("weather", ARGUMENTS)])


FAMILIES = {
    "qwen": Family(save_qwen, "Hm.</think>\n\n", call_in("qwen")),
    "minimax": Family(save_minimax, "Hm.</think>\n\n", call_in("minimax")),
    "deepseek": Family(save_deepseek, "Hm.</think>\n\n", call_in("dsml")),
    "gemma4": Family(
        save_gemma4, "<|channel>thought\nHm.<channel|>", call_in("gemma4"), "<|tool_response>"
    ),
    "mistral": Family(
        lambda folder: save_tekken(folder, 13), "[THINK]Hm.[/THINK]", call_in("mistral-v13"), "</s>"
    ),
    "harmony": Family(
        save_harmony,
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant",
        '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"12"}',
        "<|call|>",
        before_answer="<|channel|>final<|message|>",
    ),
}
each_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def request(model, schema=None, stops=None, **chat):
    chat = {"messages": QUESTION, "template_kwargs_json": '{"thinking": true}'} | chat
    sampling = {"structured_output": {"json_schema": json.dumps(schema)}} if schema else {}
    return check_request(model, chat=chat, sampling=sampling | (stops or {}))


def is_allowed(checked, token_ids):
    grammar = checked.worker_request(0).constraint.grammar
    if not grammar:
        return True
    model = checked.model
    eos_ids = list(model.info.eos_token_ids)
    matcher = LLMatcher(LLTokenizer(model.files.tokenizer_json, eos_token=eos_ids), grammar)
    for token_id in token_ids:
        if not matcher.compute_bitmask()[token_id // 8] >> (token_id % 8) & 1:
            return False
        matcher.consume_token(token_id)
    return True


def encode(model, text):
    return model.vocabulary.encode(text, add_special_tokens=False)


def reply_to(checked, text):
    """Plays a model that writes the text, which the grammar must allow and the last token end."""
    token_ids = encode(checked.model, text)
    assert is_allowed(checked, token_ids)
    stop_ids = checked.worker_request(0).sampling.stop_token_ids
    assert [each for each in token_ids if each in stop_ids] == token_ids[-1:]
    processor = OutputProcessor(checked, 0)
    for token_id in token_ids[:-1]:
        processor.add_plain_token(token_id)
    last = {"token": {"id": token_ids[-1]}, "finish_reason": inference_pb2.FINISH_REASON_STOP}
    processor.add_output(generation_pb2.Output(**last))
    return processor.take_response()


def reply_until_stop(checked, text):
    """Plays a model that writes the text until one of the request's stop strings ends it."""
    processor = OutputProcessor(checked, 0)
    for token_id in encode(checked.model, text):
        processor.add_plain_token(token_id)
        if processor.finish_reason:
            return processor.take_response()
    raise AssertionError("No stop string has matched.")


def summary(response):
    calls = [(call.name, json.loads(call.arguments)) for call in response.tool_calls]
    return response.reasoning, response.text, calls


@each_family
def test_every_tool_choice_and_a_response_format_work_after_reasoning(tmp_path, family):
    model = load(family.save(tmp_path))
    called = ("Hm.", "", [("weather", ARGUMENTS)])
    own_call = family.reasoning + family.call + family.end
    arguments = json.dumps(ARGUMENTS)

    def answer(text):
        return family.reasoning + family.before_answer + text + family.end

    assert summary(reply_to(request(model), answer("Dry."))) == ("Hm.", "Dry.", [])
    assert summary(reply_to(request(model, tools=TOOLS), own_call)) == called

    required = request(model, tools=TOOLS, tool_choice=inference_pb2.TOOL_CHOICE_REQUIRED)
    listed = json.dumps([{"name": "weather", "arguments": ARGUMENTS}])
    assert summary(reply_to(required, answer(listed))) == called
    named = request(model, tools=TOOLS, tool_name="weather")
    assert summary(reply_to(named, answer(arguments))) == called

    formatted = request(model, SCHEMA)
    either = request(model, SCHEMA, tools=TOOLS)
    assert summary(reply_to(either, own_call)) == called
    for checked in (formatted, either):
        assert summary(reply_to(checked, answer(arguments))) == ("Hm.", arguments, [])
    for checked in (required, named, formatted, either):
        assert not is_allowed(checked, encode(model, answer("Dry.")))
    assert not is_allowed(formatted, encode(model, own_call))


@pytest.mark.parametrize("key", [key for key in FAMILIES if key != "harmony"])
def test_a_clients_stop_does_not_make_a_call_of_a_draft_in_the_reasoning(tmp_path, key):
    family = FAMILIES[key]
    model = load(family.save(tmp_path))
    draft = f"Hm. {family.call} but no."
    text = family.reasoning.partition("Hm.")[0] + draft
    by_token = request(model, stops={"stop_token_ids": encode(model, "~")}, tools=TOOLS)
    assert summary(reply_to(by_token, text + "~")) == (draft, "", [])


@each_family
def test_a_complete_call_counts_before_a_stop_string(tmp_path, family):
    checked = request(load(family.save(tmp_path)), stops={"stop": ["Seen:"]}, tools=TOOLS)
    response = reply_until_stop(checked, family.reasoning + family.call + "Seen:")
    assert summary(response) == ("Hm.", "", [("weather", ARGUMENTS)])


@pytest.mark.parametrize(
    ("parser", "text", "stop", "counts"),
    [
        ("hermes", '<tool_call>{"name": "weather", "arguments": {}}', "</tool_call>", True),
        ("glm45", "<tool_call>weather", "</tool_call>", True),
        ("glm45", "<tool_call>weather", "\n", False),
        ("openai", "<|channel|>commentary to=functions.weather<|message|>", "\n", False),
    ],
)
def test_a_stop_string_ends_a_call_only_if_no_argument_can_follow(
    tmp_path, parser, text, stop, counts
):
    folder = save(tmp_path, "llama", harmony.MARKERS, template=template_with("", ""))
    checked = request(load(folder, tool_call_parser=parser), stops={"stop": [stop]}, tools=TOOLS)
    _, _, calls = summary(reply_until_stop(checked, text + stop))
    assert calls == ([("weather", {})] if counts else [])


def test_stop_strings_match_harmonys_texts_and_not_its_headers(tmp_path):
    family = FAMILIES["harmony"]
    model = load(family.save(tmp_path))
    stops = {"stop": ["assistant", "final", "json", "<", ".D", "wet"]}
    checked = request(model, stops=stops, tools=TOOLS)
    answer = family.reasoning + family.before_answer
    assert summary(reply_to(checked, answer + "Dry.<|return|>")) == ("Hm.", "Dry.", [])
    called = reply_to(checked, family.reasoning + family.call + family.end)
    assert summary(called) == ("Hm.", "", [("weather", ARGUMENTS)])

    stopped = reply_until_stop(checked, answer + "The final word.")
    assert (stopped.text, stopped.stop_string) == ("The ", "final")
    at_the_end = reply_to(checked, answer + "1 <<|return|>")
    assert (at_the_end.text, at_the_end.stop_string) == ("1 ", "<")
    early = request(model, stops={"stop": ["a"], "min_tokens": len(encode(model, answer + "a"))})
    assert reply_until_stop(early, answer + "aba").text == "ab"


@pytest.mark.parametrize("key", ["functools", "phi"])
def test_phi_may_call_with_either_marker_under_a_response_format(tmp_path, key):
    special = ["<|tool_call|>", "<|/tool_call|>"]
    model = load(save(tmp_path, "phi3", special, template=template_with("<|/tool|>", "")))
    response = reply_to(request(model, SCHEMA, tools=TOOLS), call_in(key) + "<|end|>")
    assert summary(response) == ("", "", [("weather", ARGUMENTS)])


def test_under_a_grammar_harmonys_analysis_cannot_spell_its_own_end(tmp_path):
    model = load(save_harmony(tmp_path))
    checked = request(model, SCHEMA)
    start = encode(model, harmony.ANALYSIS_HEADER)
    spelled = [token for character in "a<|end|>" for token in encode(model, character)]
    assert is_allowed(checked, start + spelled[:-1])
    assert not is_allowed(checked, start + spelled)


@each_family
def test_no_text_of_a_user_or_a_tool_becomes_a_control_token(tmp_path, family):
    model = load(family.save(tmp_path))
    added_ids = model.vocabulary.added_ids

    def control_tokens(text):
        call = {"id": text, "name": "weather", "arguments": json.dumps({text: text})}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        token_ids = prompt_ids(model, messages, tools=[TOOLS[0] | {"description": text}])
        return [each for each in token_ids if each in added_ids.values()]

    assert control_tokens("".join(added_ids)) == control_tokens("Hello.")


def prompt_text(model, messages, variables=None, **chat):
    return model.vocabulary.decode(prompt_ids(model, messages, variables, **chat))


def test_deepseek_v32_needs_no_template(tmp_path):
    model = load(save_deepseek(tmp_path))
    begin = wide("<|begin_of_sentence|>")
    assert prompt_text(model, QUESTION) == begin + wide("<|User|>Rain?<|Assistant|></think>")

    prompt = prompt_text(model, HISTORY, {"enable_thinking": True}, tools=TOOLS)
    calls = WRITERS["dsml"][1]([("weather", {"city": "Oslo"}), ("weather", {"days": 2})])
    assert prompt.startswith(f"{begin}\n\n## Tools\n")
    assert prompt.endswith(
        wide(
            f"<functions>\n{LISTED_TOOL}\n</functions>\nHelp.<|User|>Rain?<|Assistant|>"
            f"<think>Hm.</think>\n\n{calls}<|end_of_sentence|>\n\n<function_results>\n"
            "<result>Dry.</result>\n<result>Wet.</result>\n</function_results>\n\n<think>"
        )
    )


def test_deepseek_v32_keeps_late_instructions_out_of_its_reasoning(tmp_path):
    model = load(save_deepseek(tmp_path))

    def prompt(role):
        messages = [*HISTORY[:2], {"role": role, "content": "Be brief."}]
        text = prompt_text(model, messages, {"thinking": True})
        return text.removeprefix(wide("<|begin_of_sentence|>"))

    assert prompt("system") == wide("Help.\n\nBe brief.<|User|>Rain?<|Assistant|><think>")
    assert prompt("developer") == wide(
        "Help.<|User|>Rain?<|Assistant|></think>"
        "<|User|>\n\n# The user's message is: Be brief.<|Assistant|><think>"
    )


MISTRAL_TOOLS = (
    f'[AVAILABLE_TOOLS][{{"type": "function", "function": {LISTED_TOOL}}}][/AVAILABLE_TOOLS]'
)
MISTRAL_START = f"<s>[SYSTEM_PROMPT]Help.[/SYSTEM_PROMPT]{MISTRAL_TOOLS}[INST]Rain?[/INST]"
MISTRAL_LIST = (
    '[TOOL_CALLS][{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1b2c3d4e"}, '
    '{"name": "weather", "arguments": {"days": 2}, "id": "NEW_ID"}]</s>'
)
MISTRAL_RESULTS = (
    "[TOOL_RESULTS]a1b2c3d4e[TOOL_CONTENT]Dry.[/TOOL_RESULTS]"
    "[TOOL_RESULTS]NEW_ID[TOOL_CONTENT]Wet.[/TOOL_RESULTS]"
)
MISTRAL_PROMPTS = {
    3: f"<s>{MISTRAL_TOOLS}[INST]Help.\n\nRain?[/INST]{MISTRAL_LIST}"
    '[TOOL_RESULTS]{"content": "Dry.", "call_id": "a1b2c3d4e"}[/TOOL_RESULTS]'
    '[TOOL_RESULTS]{"content": "Wet.", "call_id": "NEW_ID"}[/TOOL_RESULTS]',
    7: MISTRAL_START + MISTRAL_LIST + MISTRAL_RESULTS,
    11: f'{MISTRAL_START}[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{{"city": "Oslo"}}'
    f'[TOOL_CALLS]weather[CALL_ID]NEW_ID[ARGS]{{"days": 2}}</s>{MISTRAL_RESULTS}',
    13: f'{MISTRAL_START}[THINK]Hm.[/THINK][TOOL_CALLS]weather[ARGS]{{"city": "Oslo"}}'
    '[TOOL_CALLS]weather[ARGS]{"days": 2}</s>'
    "[TOOL_RESULTS]Dry.[/TOOL_RESULTS][TOOL_RESULTS]Wet.[/TOOL_RESULTS]",
}


@pytest.mark.parametrize("version", MISTRAL_PROMPTS)
def test_mistral_needs_only_tekken_json(tmp_path, version):
    model = load(save_tekken(tmp_path, version))
    prompt = prompt_text(model, HISTORY, tools=TOOLS)
    # A foreign id becomes one of nine characters, which is the same in the call and its result.
    pattern = re.escape(MISTRAL_PROMPTS[version])
    pattern = pattern.replace("NEW_ID", "([a-zA-Z0-9]{9})", 1).replace("NEW_ID", r"\1")
    assert re.fullmatch(pattern, prompt), prompt
    assert prompt_text(model, HISTORY, tools=TOOLS) == prompt

    response = reply_to(request(model, tools=TOOLS), call_in("mistral-v3") + "</s>")
    assert re.fullmatch("[a-zA-Z0-9]{9}", response.tool_calls[0].id)


def test_tekken_json_gives_the_ids_of_tiktoken_after_the_control_tokens(tmp_path):
    vocabulary = load(save_tekken(tmp_path, 7)).vocabulary
    ranks = {token: rank for rank, token in enumerate(TEKKEN_RANKS[:-1])}
    oracle = tiktoken.Encoding("", pat_str=TEKKEN_PATTERN, mergeable_ranks=ranks, special_tokens={})
    text = "".join(
        random.Random(0).choices(["Rain", "ain", " ", "世", "12", "unused", "\n"], k=200)
    )
    token_ids = vocabulary.encode(text, add_special_tokens=True)
    assert token_ids == [1, *(30 + rank for rank in oracle.encode(text))]
    assert vocabulary.decode(token_ids) == "<s>" + text


def test_a_tekken_json_that_is_broken_or_too_new_says_so(tmp_path):
    with pytest.raises(RequestError, match="--chat-template"):
        request(load(save_tekken(tmp_path, 99)))
    (tmp_path / "tekken.json").write_text('{"vocab": []}')
    with pytest.raises(StartError, match=r"tekken\.json is not a valid Tekken tokenizer"):
        load(tmp_path)


def test_harmony_needs_no_template(tmp_path):
    prompt = prompt_text(load(save_harmony(tmp_path)), HISTORY, tools=TOOLS)
    call = "<|start|>assistant to=functions.weather<|channel|>commentary json<|message|>"
    result = "<|call|><|start|>functions.weather to=assistant<|channel|>commentary<|message|>"
    assert prompt.endswith(
        "<|start|>developer<|message|># Instructions\n\nHelp.\n\n# Tools\n\n## functions\n\n"
        "namespace functions {\n\n// Asks.\ntype weather = (_: {\ncity: string,\n}) => any;\n\n"
        "} // namespace functions<|end|><|start|>user<|message|>Rain?<|end|>"
        "<|start|>assistant<|channel|>analysis<|message|>Hm.<|end|>"
        f'{call}{{"city":"Oslo"}}{result}Dry.<|end|>{call}{{"days":2}}{result}Wet.<|end|>'
        "<|start|>assistant"
    )


def test_a_final_message_in_harmony_can_be_continued(tmp_path):
    model = load(save_harmony(tmp_path))
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    checked = request(model, messages=begun, continue_final_message=True)
    assert summary(reply_to(checked, " dry.<|return|>")) == ("", " dry.", [])


@pytest.mark.parametrize("arguments", ["null", "[]", '{"city": "Os'])
def test_past_arguments_that_are_no_object_do_not_end_the_conversation(tmp_path, arguments):
    call = {"id": "1", "name": "weather", "arguments": arguments}
    messages = [*QUESTION, {"role": "assistant", "tool_calls": [call]}, HISTORY[-1]]
    prompt = prompt_text(load(save_deepseek(tmp_path)), messages)
    assert wide('<|DSML|invoke name="weather">\n\n</|DSML|invoke>') in prompt


def test_kimi_gets_ids_that_name_the_tool_and_its_own_switch_for_reasoning():
    template = (
        "{# <|tool_calls_section_begin|> #}{{ thinking }}{% for m in messages %} {{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.id }}{{ call.function.arguments | list }}"
        "{% endfor %}{{ m.tool_call_id }}{% endfor %}"
    )
    assert prompt_text(served_model(template), HISTORY, {"enable_thinking": False}) == (
        "False Help. Rain? functions.weather:0['city']functions.weather:1['days'] "
        "Dry.functions.weather:0 Wet.functions.weather:1"
    )


def test_gemma_gets_a_remark_before_a_call_as_reasoning():
    template = (
        "{# <|tool_call> #}{% for m in messages %}"
        "({{ m.reasoning }}|{{ m.content }}{{ m.tool_calls and m.tool_calls[0].function.name }})"
        "{% endfor %}"
    )
    prompt = prompt_text(served_model(template), [*QUESTION, HISTORY[2] | {"content": "Wait."}])
    assert prompt == "(|Rain?)(Hm.\n\nWait.|weather)"


# This renders each message's content, and the name of its first call.
TURNS = (
    "{% for m in messages %}"
    "({{ m.content }}{{ m.tool_calls[0].function.name if m.tool_calls }})"
    "{% endfor %}"
)


def test_any_template_gets_results_in_the_order_of_their_calls():
    assert prompt_text(served_model(TURNS), HISTORY) == "(Help.)(Rain?)(weather)(Dry.)(Wet.)"


@pytest.mark.parametrize("signs", ["<|tool_call>", "".join(harmony.TEMPLATE_SIGNS)])
def test_a_remark_before_a_call_is_still_there_in_the_next_turn(signs):
    model = served_model(f"{{# {signs} #}}{TURNS}")
    call = {"role": "assistant", "content": "Wait.", "tool_calls": HISTORY[2]["tool_calls"][:1]}
    turn = [*QUESTION, call, HISTORY[-1]]
    answer = {"role": "assistant", "content": "No."}
    start = "(Rain?)(weather)(Dry.)"
    assert prompt_text(model, [*turn, answer, *QUESTION]) == start + "(Wait.\n\nNo.)(Rain?)"
    assert prompt_text(model, [*turn, *QUESTION]) == start + "(Wait.)(Rain?)"


def test_system_messages_are_merged_only_if_the_template_refuses_later_ones():
    refusal = "{{ raise_exception('No.') if 'system' in messages[1:] | map(attribute='role') }}"
    roles = ["system", "developer", "user", "system"]
    messages = [{"role": role, "content": text} for role, text in zip(roles, "abcd", strict=True)]
    assert prompt_text(served_model(refusal + TURNS), messages) == "(a\n\nb\n\nd)(c)"
    assert prompt_text(served_model(TURNS), messages) == "(a)(b)(c)(d)"


def test_gpt_oss_gets_the_default_of_an_enum_as_text():
    template = (
        "{% for param_spec in tools[0].function.parameters.properties.values() %}"
        "{{ ';' + param_spec.default }}{% endfor %}{{ tools[0].function.name }}" + TURNS
    )
    properties = {
        "a": {"enum": [1, 2], "default": 1},
        "b": {"enum": ["x", None], "default": None},
        "c": {"oneOf": [{"type": "number"}], "default": 2.5},
        "d": {"enum": ["x"], "default": "x"},
    }
    tools = [{"name": "f", "parameters_json": json.dumps({"properties": properties})}]
    model = served_model(template, tool_call_parser="openai")
    assert prompt_text(model, QUESTION, tools=tools) == ";1;null;2.5;xf(Rain?)"


def test_phi_gets_its_tools_in_the_system_message():
    template = (
        "{% for message in messages %}{{ message.content }}"
        "{% if message.tools %}<|tool|>{{ message['tools'] }}<|/tool|>{% endif %}{% endfor %}"
    )
    model = served_model(template, tool_call_parser="phi4_mini_json")
    prompt = prompt_text(model, HISTORY[:2], tools=TOOLS)
    assert prompt == f"Help.<|tool|>[{LISTED_TOOL}]<|/tool|>Rain?"


def test_a_processors_template_is_found(tmp_path):
    save(tmp_path, "gemma3")
    (tmp_path / "processor_config.json").write_text(
        '{"chat_template": "{{ messages[0].content }}"}'
    )
    assert prompt_text(load(tmp_path), QUESTION) == "Rain?"


def test_only_an_image_token_may_lack_a_row_in_the_embedding(tmp_path):
    save(tmp_path, "llama", ["<image_soft_token>"])
    rows = byte_tokenizer().get_vocab_size()
    with pytest.raises(StartError, match="the embedding has only"):
        read_assets(tmp_path, read_tokenizer(tmp_path), rows)
    (tmp_path / "tokenizer_config.json").write_text('{"image_token": "<image_soft_token>"}')
    assets = read_assets(tmp_path, read_tokenizer(tmp_path), rows)
    assert assets.special_tokens == {"image_token": "<image_soft_token>"}


def test_the_tokenizers_folder_gives_the_template_and_the_models_the_defaults(tmp_path):
    other = tmp_path / "tokenizer"
    other.mkdir()
    save(other, "llama", template="{{ other }}")
    save(tmp_path, "llama", template="{{ own }}")
    (tmp_path / "generation_config.json").write_text('{"top_k": 5}')
    assets = read_assets(tmp_path, read_tokenizer(other), 400, tokenizer_folder=other)
    assert (assets.chat_template, assets.sampling_defaults) == ("{{ other }}", {"top_k": 5})


def test_each_unknown_parser_is_a_cause_and_no_router_ignores_one():
    causes = unknown_parser_causes(TextOptions(tool_call_parser="a", reasoning_parser="b"))
    assert [cause.split()[:2] for cause in causes] == [
        ["--tool-call-parser", "a"],
        ["--reasoning-parser", "b"],
    ]
    assert not unknown_parser_causes(TextOptions(tool_call_parser="none"))
    with pytest.raises(RequestError, match="parser granite, which this router lacks"):
        request(served_model(tool_call_parser="granite"))

"""Brings a chat from OpenAI's form into the one that a family's chat template insists on."""

import hashlib
import json
import re
import secrets
import string
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from kvrelay.errors import RequestError
from kvrelay.text import reasoning
from kvrelay.text.tools import registry

Message = dict[str, Any]

_MISTRAL_ID_CHARS = 9
_MISTRAL_ID = re.compile(f"[a-zA-Z0-9]{{{_MISTRAL_ID_CHARS}}}")
_KIMI_ID = re.compile(r"functions\..+:\d+")
_ADDS_DEFAULT_TO_TEXT = re.compile(r"\+ param_spec\.default\s*-?\}\}")
_HARMONY_EFFORTS = ("low", "medium", "high")


@dataclass(frozen=True, kw_only=True)
class TemplateNeeds:
    """What a template needs beyond OpenAI's form. Most need nothing."""

    is_gemma4: bool = False
    is_harmony: bool = False
    is_kimi: bool = False
    is_mistral: bool = False
    defaults_as_text: bool = False  # gpt-oss's fails on an enum's default that is no string.
    reasoning_in_content: bool = False  # Mistral's templates have no field for past reasoning.
    tools_in_system_message: bool = False  # Phi-4-mini's reads them there, as a text.

    @classmethod
    def of(cls, template: str) -> Self:
        tool_format = registry.format_shown_by(template)
        return cls(
            is_gemma4=tool_format == "gemma4",
            is_harmony=tool_format == "openai",
            is_kimi=tool_format == "kimi_k2",
            is_mistral=tool_format == "mistral",
            defaults_as_text=bool(_ADDS_DEFAULT_TO_TEXT.search(template)),
            reasoning_in_content=(
                reasoning.MISTRAL.opener in template and "reasoning_content" not in template
            ),
            tools_in_system_message="<|/tool|>" in template and "message['tools']" in template,
        )

    def new_call_id(self, name: str, earlier_calls: int) -> str:
        """Returns an id in the template's style. `earlier_calls` counts those of the whole chat."""
        if self.is_kimi:
            return _kimi_id("", name, earlier_calls)
        if self.is_mistral:
            alphabet = string.ascii_letters + string.digits
            return "".join(secrets.choice(alphabet) for _ in range(_MISTRAL_ID_CHARS))
        return f"call_{secrets.token_hex(12)}"

    def adapt_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        if self.defaults_as_text and isinstance(variables.get("tools"), list):
            variables = variables | {"tools": list(map(_with_text_defaults, variables["tools"]))}
        if self.is_kimi and "enable_thinking" in variables:
            return {"thinking": variables["enable_thinking"], **variables}  # Kimi's name for it.
        return _harmony_variables(variables) if self.is_harmony else variables

    def adapt_messages(self, messages: list[Message]) -> list[Message]:
        """Returns the messages for the template, and may change those that it is given."""
        if self.is_mistral:
            _replace_call_ids(messages, _mistral_id)
        if self.is_kimi:
            _replace_call_ids(messages, _kimi_id)
        if self.reasoning_in_content:
            _move_reasoning_into_content(messages)
        if self.is_gemma4 or self.is_harmony:
            messages = list(_with_past_remarks_in_answers(messages))
        if self.is_gemma4:
            _move_remarks_into_reasoning(messages)
        # In many templates, only its place tells to which call a result belongs.
        rewrite = _one_call_a_message if self.is_harmony else _results_in_order
        return list(rewrite_calls(messages, rewrite))


def _replace_call_ids(messages: list[Message], new_id: Callable[[str, str, int], str]) -> None:
    """Changes the ids of calls and their results. `new_id` gets an id, a name and a counter."""
    replacements = {}
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            replacement = new_id(call["id"], call["function"]["name"], count)
            replacements[call["id"]] = replacement
            call["id"] = replacement
            count += 1
        if message["role"] == "tool":
            given = message.get("tool_call_id", "")
            message["tool_call_id"] = replacements.get(given, given)


def _mistral_id(given: str, name: str, count: int) -> str:
    """Gives the same id in every turn, so that the prompt's beginning stays in the cache."""
    if _MISTRAL_ID.fullmatch(given):
        return given
    return hashlib.sha256(given.encode()).hexdigest()[:_MISTRAL_ID_CHARS]


def _kimi_id(given: str, name: str, count: int) -> str:
    """Kimi's template writes only a call's id, so the id has to hold the name."""
    return given if _KIMI_ID.fullmatch(given) else f"functions.{name}:{count}"


def _move_reasoning_into_content(messages: list[Message]) -> None:
    markers = reasoning.MISTRAL
    for message in messages:
        if message["role"] == "assistant" and (thought := message.get("reasoning")):
            message["content"] = markers.opener + thought + markers.closer + message["content"]


def _with_past_remarks_in_answers(messages: list[Message]) -> Iterator[Message]:
    """Moves the content that came with an earlier turn's calls to the start of that turn's answer.

    Gemma 4's and gpt-oss's templates can render such a remark before its call only as reasoning,
    and they drop the reasoning of earlier turns.
    """
    user_indices = (index for index, message in enumerate(messages) if message["role"] == "user")
    current_turn = max(user_indices, default=-1) + 1
    remarks: list[str] = []
    for message in messages[:current_turn]:
        if message["role"] == "assistant":
            if message["content"]:
                remarks.append(message["content"])
            if message.get("tool_calls"):
                message["content"] = ""
            else:
                message["content"] = "\n\n".join(remarks)
                remarks = []
        elif message["role"] == "user" and remarks:  # The turn has ended without an answer.
            yield {"role": "assistant", "content": "\n\n".join(remarks)}
            remarks = []
        yield message
    yield from messages[current_turn:]


def _move_remarks_into_reasoning(messages: list[Message]) -> None:
    """Gemma 4's template ends the model's turn after the content of a message that has calls, and
    opens no new turn for the reply to their results.
    """
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            message["reasoning"] = _reasoning_and_content(message)
            message["content"] = ""


def _reasoning_and_content(message: Message) -> str:
    return "\n\n".join(filter(None, (message.get("reasoning"), message["content"])))


def _harmony_variables(variables: dict[str, Any]) -> dict[str, Any]:
    effort = variables.get("reasoning_effort", "medium")
    if effort not in _HARMONY_EFFORTS:
        raise RequestError(
            f"This model's reasoning_effort is low, medium or high; got {str(effort)[:100]!r}.",
            "reasoning_effort",
        )
    for tool in variables.get("tools") or ():
        if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
            tool["function"].setdefault("description", "")  # gpt-oss's template fails without.
    return variables


def _with_text_defaults(tool: Any) -> Any:
    """Returns a copy of a tool in which the defaults of enum and oneOf parameters are strings."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)} as schema} as function}:
            properties = {name: _with_text_default(each) for name, each in properties.items()}
            parameters = {**schema, "properties": properties}
            return {**tool, "function": {**function, "parameters": parameters}}
    return tool


def _with_text_default(schema: Any) -> Any:
    has_choices = isinstance(schema, dict) and (schema.get("enum") or schema.get("oneOf"))
    if not has_choices or isinstance(schema.get("default", ""), str):
        return schema
    return schema | {"default": json.dumps(schema["default"], ensure_ascii=False)}


def rewrite_calls(
    messages: list[Message], rewrite: Callable[[Message, list[list[Message]]], Iterator[Message]]
) -> Iterator[Message]:
    """Passes each message that has calls through `rewrite`, with the results of each call."""
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        if not message.get("tool_calls"):
            yield message
            continue
        first_result = index
        while index < len(messages) and messages[index]["role"] == "tool":
            index += 1
        results = messages[first_result:index]
        yield from rewrite(message, _results_by_call(message["tool_calls"], results))


def _results_by_call(calls: list[dict[str, Any]], results: list[Message]) -> list[list[Message]]:
    """Matches results to calls by id, or by order where the ids do not tell."""
    positions = {call["id"]: position for position, call in enumerate(calls)}
    if len(positions) < len(calls):
        positions = {}
    by_call: list[list[Message]] = [[] for _ in calls]
    for order, result in enumerate(results):
        position_by_order = min(order, len(calls) - 1)
        position = positions.get(result.get("tool_call_id"), position_by_order)
        by_call[position].append(result)
    return by_call


def _results_in_order(message: Message, results_by_call: list[list[Message]]) -> Iterator[Message]:
    yield message
    for results in results_by_call:
        yield from results


def _one_call_a_message(
    message: Message, results_by_call: list[list[Message]]
) -> Iterator[Message]:
    """Gives each call a message of its own, which its result follows.

    gpt-oss's template renders only a message's first call, and credits a result to the last call
    that it has rendered. It also refuses a call that comes with both reasoning and content.
    """
    thinking = _reasoning_and_content(message)
    for call, results in zip(message["tool_calls"], results_by_call, strict=True):
        yield {"role": message["role"], "content": "", "thinking": thinking, "tool_calls": [call]}
        yield from results
        thinking = ""

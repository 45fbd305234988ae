"""Finds the parts of a chat that its template leaves out.

The template is run on a copy of the chat in which each part's text is a numbered tag. A part whose
tag is missing from the result does not reach the model.
"""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.text.chat import ChatTemplate

Message = dict[str, Any]

# Digits pass through every filter and escape that a template may apply.
_PREFIX = str(10**11 + secrets.randbelow(10**11))
_TAG = re.compile(_PREFIX + r"\d{6}")


@dataclass
class Omissions:
    tools: bool = False
    documents: bool = False
    contents: list[int] = field(default_factory=list)  # of the messages with these indices
    tool_calls: list[int] = field(default_factory=list)


def find_omissions(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
) -> Omissions:
    """An assistant's content does not count: templates shorten that on purpose."""
    tools_tag = _tag(0)
    documents_tag = _tag(1)
    content_tags = {}
    call_tags = {}
    tagged_messages = []
    for index, message in enumerate(messages):
        tagged = dict(message)
        if message["role"] != "assistant" and message["content"].strip():
            tagged["content"] = content_tags[index] = _tag(2 * index + 2)
        if calls := message.get("tool_calls"):
            call_tags[index] = _tag(2 * index + 3)
            tagged["tool_calls"] = [_tagged_call(call, call_tags[index]) for call in calls]
        tagged_messages.append(tagged)

    tagged_variables = dict(variables)
    if tools := variables.get("tools"):
        tagged_variables["tools"] = _with_tag(tools, tools_tag, only="name")
    if documents := variables.get("documents"):
        tagged_variables["documents"] = _with_tag(documents, documents_tag)
    try:
        found = set(_TAG.findall(template.render(tagged_messages, tagged_variables)))
    except RequestError:  # it insists on the real text, so it does read it
        return Omissions()
    return Omissions(
        tools=bool(tools) and tools_tag not in found,
        documents=bool(documents) and documents_tag not in found,
        contents=[index for index, tag in content_tags.items() if tag not in found],
        tool_calls=[index for index, tag in call_tags.items() if tag not in found],
    )


def _tag(number: int) -> str:
    return f"{_PREFIX}{number:06}"


def _tagged_call(call: Message, tag: str) -> Message:
    """Some templates write no name, and some want the arguments as text."""
    given = call["function"]["arguments"]
    keys = [*given, tag] if isinstance(given, dict) else [tag]
    arguments = f'{{"{tag}": "{tag}"}}' if isinstance(given, str) else dict.fromkeys(keys, tag)
    return call | {"function": {"name": tag, "arguments": arguments}}


def _with_tag(value: Any, tag: str, only: str = "", key: str = "") -> Any:
    """A JSON value with the tag in place of each string, or `only` of those under that key."""
    if isinstance(value, dict):
        return {name: _with_tag(item, tag, only, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_tag(item, tag, only) for item in value]
    return tag if isinstance(value, str) and only in ("", key) else value

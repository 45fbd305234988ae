"""Finds the parts of a chat that its template leaves out.

The template is run on a copy of the chat in which each part's text is a numbered tag. A part whose
tag is missing from the result does not reach the model.
"""

import itertools
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvrelay.errors import RequestError
from kvrelay.text.chat import ChatTemplate
from kvrelay.text.history import Message

# A tag is all digits, because digits pass through every filter and escape of a template.
_PREFIX = str(10**11 + secrets.randbelow(10**11))
_TAG = re.compile(_PREFIX + r"\d{6}")


@dataclass
class Omissions:
    """The parts of a chat that do not reach the prompt."""

    tools: bool = False
    documents: bool = False
    contents: list[int] = field(default_factory=list)  # indices of messages
    tool_calls: list[int] = field(default_factory=list)  # indices of messages


def find_omissions(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any]
) -> Omissions:
    """Returns what is left out. Templates shorten an assistant's text on purpose, so that is not
    looked for.
    """
    tags = (f"{_PREFIX}{number:06}" for number in itertools.count())
    tools_tag = next(tags)
    documents_tag = next(tags)
    content_tags = {}
    call_tags = {}
    tagged_messages = []
    for index, message in enumerate(messages):
        tagged = dict(message)
        if message["role"] != "assistant" and message["content"].strip():
            content_tags[index] = next(tags)
            tagged["content"] = content_tags[index]
        if calls := message.get("tool_calls"):
            call_tags[index] = next(tags)
            tagged["tool_calls"] = [_tagged_call(call, call_tags[index]) for call in calls]
        tagged_messages.append(tagged)

    tools = variables.get("tools")
    documents = variables.get("documents")
    tagged_variables = dict(variables)
    if tools:
        tagged_variables["tools"] = _with_tag(tools, tools_tag, only_under="name")
    if documents:
        tagged_variables["documents"] = _with_tag(documents, documents_tag)

    try:
        rendered = template.render(tagged_messages, tagged_variables)
    except RequestError:  # A template that insists on the real text does read that text.
        return Omissions()
    found = set(_TAG.findall(rendered))
    return Omissions(
        tools=bool(tools) and tools_tag not in found,
        documents=bool(documents) and documents_tag not in found,
        contents=[index for index, tag in content_tags.items() if tag not in found],
        tool_calls=[index for index, tag in call_tags.items() if tag not in found],
    )


def _tagged_call(call: Message, tag: str) -> Message:
    """Puts the tag in the arguments as well as the name, because some templates render no name."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, str):
        arguments = f'{{"{tag}": "{tag}"}}'
    elif isinstance(arguments, dict):
        arguments = dict.fromkeys([*arguments, tag], tag)
    else:
        arguments = {tag: tag}
    return call | {"function": {"name": tag, "arguments": arguments}}


def _with_tag(value: Any, tag: str, only_under: str = "", key: str = "") -> Any:
    """Returns a JSON value with the tag in place of its strings.

    With `only_under`, only the strings under that key are replaced. `key` is the one above `value`.
    """
    if isinstance(value, dict):
        return {name: _with_tag(item, tag, only_under, name) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_tag(item, tag, only_under) for item in value]
    is_replaced = isinstance(value, str) and only_under in ("", key)
    return tag if is_replaced else value

"""Renders a chat's messages and tools into a prompt, with the model's chat template.

Some templates silently leave out parts of a chat, such as its tools or a system message. Such a
part is written into a message that the template does render, or else the request is refused.
"""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from enum import Enum, auto
from typing import Any

from pydantic_core import from_json

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.efforts import nearest_effort
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.omissions import find_omissions
from kvrelay.services.router.frontend.repairs import (
    SYSTEM_ROLES,
    Repair,
    append_reminders,
    paragraphs,
    repairs_to_try,
)
from kvrelay.text.history import Message

_REQUIRED = inference_pb2.TOOL_CHOICE_REQUIRED
# The application writes these messages itself, and may use control tokens in them on purpose.
_TRUSTED_ROLES = (*SYSTEM_ROLES, "assistant")
_MENTIONS_DEVELOPER = re.compile("['\"]developer['\"]")
_REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")  # Templates disagree on the name.
_END_OF_MESSAGE = "kvrelayEndOfFinalMessage"  # This shows where a continued prompt must be cut.
_TOOLS_HEADING = "You can call these tools:"
_CALL_ANY_TOOL = 'Reply with a JSON list of calls: [{"name": ..., "arguments": {...}}]'
_CALL_NAMED_TOOL = "Reply with the arguments for {name}, as a JSON object."


class _Arguments(Enum):
    """The forms in which a template may want the arguments of past calls, in the order tried."""

    PARSED = auto()
    TEXT = auto()  # DeepSeek's templates fail on any other.
    OBJECTS = auto()  # A model wrote the arguments, so they may be no object. Those become {}.


class Conversation:
    """A checked chat, and the prompt that it renders to, which is in `text`.

    With `guard_controls`, control tokens that are spelled in untrusted text are marked, so that
    they cannot forge a turn. Only the model's escaper can then encode `text`.

    `now` is the time for a template that writes the date. A resumed request keeps its first one.
    """

    def __init__(
        self,
        chat: inference_pb2.Chat,
        model: ServedModel,
        *,
        guard_controls: bool,
        now: datetime | None = None,
    ) -> None:
        _check_sizes(chat, model)
        self.chat = chat
        self._model = model
        self._guard_controls = guard_controls
        self._now = now or datetime.now()
        self._knows_developer_role = bool(_MENTIONS_DEVELOPER.search(model.files.chat_template))
        functions = [_function_of(tool) for tool in chat.tools]
        self.tool_schemas = {function["name"]: function.get("parameters") for function in functions}
        is_listed = (not tool.is_unlisted for tool in chat.tools)
        self._functions = list(itertools.compress(functions, is_listed))
        self._template = model.tool_template if chat.tools else model.template
        self._variables = self._template_variables()
        self._messages: list[Message] = []
        self.text = self._render()

    def leaves_reasoning_open(self, opener: str, closer: str) -> bool | None:
        """Returns whether the prompt ends inside reasoning, or None if the model may choose."""
        if self.chat.continue_final_message:
            final_text = self.chat.messages[-1].content
            if final_text.strip():
                return final_text.rfind(opener) > final_text.rfind(closer)
        prompt = self.text.rstrip()
        if prompt.endswith(opener):
            return True
        if prompt.endswith(closer):
            return False
        return None

    def _mark_untrusted(self, value: Any) -> Any:
        return self._model.escaper.escape(value) if self._guard_controls else value

    def _template_variables(self) -> dict[str, Any]:
        chat = self.chat
        if chat.continue_final_message and chat.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        if chat.HasField("add_generation_prompt"):
            add_generation_prompt = chat.add_generation_prompt
        else:
            add_generation_prompt = not chat.continue_final_message
        kwargs = limits.parse_json_object("chat_template_kwargs", chat.template_kwargs_json or "{}")
        variables = {
            "add_generation_prompt": add_generation_prompt,
            "strftime_now": self._now.strftime,
            **self._model.template_defaults,
            **kwargs,
        }
        if "documents" in kwargs:
            variables["documents"] = self._mark_untrusted(kwargs["documents"])
        if self._functions:
            tools = [{"type": "function", "function": function} for function in self._functions]
            variables["tools"] = self._mark_untrusted(tools)
        needs = self._model.template_needs
        if chat.effort_hint and "reasoning_effort" not in kwargs:
            effort = nearest_effort(chat.effort_hint, self._template, needs, variables)
            variables["reasoning_effort"] = effort
        return needs.adapt_variables(variables)

    def _render(self) -> str:
        """Renders the chat as it is, or else in the first other form that the template accepts."""
        try:
            return self._render_every_part(_Arguments.PARSED, repairs=())
        except RequestError:
            has_calls = any(message.tool_calls for message in self.chat.messages)
            argument_forms = list(_Arguments) if has_calls else [_Arguments.PARSED]
            # The first form is the chat as it is, which has just been refused.
            _, *other_forms = itertools.product(repairs_to_try(self.chat), argument_forms)
            for repairs, arguments in other_forms:
                with suppress(RequestError):
                    return self._render_every_part(arguments, repairs)
            raise

    def _render_every_part(self, arguments: _Arguments, repairs: Iterable[Repair]) -> str:
        chat = self.chat
        # These are in the client's order, which the messages for the template need not keep.
        self._messages = [self._template_message(message, arguments) for message in chat.messages]
        messages = self._messages
        for repair in repairs:
            messages = repair(messages)
        messages = self._model.template_needs.adapt_messages(messages)
        omitted = find_omissions(self._template, messages, self._variables)
        if omitted.documents:
            raise RequestError(
                "This model's chat template leaves out documents. Put them in a message.",
                "documents",
            )
        self._move_system_texts(messages, omitted.contents)
        for index in omitted.tool_calls:
            message = messages[index]
            calls = _calls_as_text(message["tool_calls"])
            message["content"] = paragraphs(message["content"], calls)
        may_call_tools = chat.tool_name or chat.tool_choice != inference_pb2.TOOL_CHOICE_NONE
        if omitted.tools and chat.tools and may_call_tools:
            return self._render_with_tools_as_text(messages, omitted.contents)
        return self._apply_template(messages)

    def _move_system_texts(self, messages: list[Message], omitted: list[int]) -> None:
        """Adds the text of each omitted system message to a message that the template renders.

        Mistral's template renders the system message only if a user's message is the last, and
        DeepSeek's keeps only the last system message. The omitted messages stay in the list, so
        that the template treats all the others as it did before.
        """
        # A template that knows the user's role and still skips a turn does so on purpose.
        moved = [index for index in omitted if messages[index]["role"] != "user"]
        placed = append_reminders(messages, moved, unusable=set(omitted))
        moved = [index for index in moved if index not in placed]
        if not moved:
            return
        for index in moved:
            if messages[index]["role"] not in SYSTEM_ROLES:
                raise self._omitted_message_error(messages[index])
        target = _target_for_system_text(messages, set(omitted))
        if target is None:
            raise self._omitted_message_error(messages[moved[0]])
        # System texts keep their order among themselves, and come before a user's text.
        order = [*moved, target]
        if messages[target]["role"] in SYSTEM_ROLES:
            order.sort()
        messages[target]["content"] = paragraphs(*(messages[index]["content"] for index in order))

    def _omitted_message_error(self, message: Message) -> RequestError:
        index = next(index for index, given in enumerate(self._messages) if given is message)
        return RequestError(
            f"This model's chat template leaves out messages[{index}], whose role is "
            f"{self.chat.messages[index].role[:100]!r}. Put its text in a user's message.",
            "messages",
        )

    def _render_with_tools_as_text(self, messages: list[Message], omitted: list[int]) -> str:
        """Lists the tools in the first place where the template lets the list through."""
        if self._model.template_needs.tools_in_system_message and not self._forces_call:
            return self._apply_template(self._with_tools_in_system_message(messages))
        tools_text = self._tools_as_text()
        *preferred, last_resort = _variants_with_text(messages, tools_text, set(omitted))
        for variant in preferred:
            with suppress(RequestError):  # Some templates refuse a system message.
                prompt = self._apply_template(variant)
                if tools_text in prompt:
                    return prompt
        prompt = self._apply_template(last_resort)
        if tools_text not in prompt:
            raise RequestError(
                "This model's chat template has no place for tools. "
                "Start the server with a --chat-template that lists them.",
                "tools",
            )
        return prompt

    @property
    def _forces_call(self) -> bool:
        return bool(self.chat.tool_name) or self.chat.tool_choice == _REQUIRED

    def _with_tools_in_system_message(self, messages: list[Message]) -> list[Message]:
        tools = self._mark_untrusted(json.dumps(self._functions, ensure_ascii=False))
        first, *rest = messages
        if first["role"] == "system":
            return [first | {"tools": tools}, *rest]
        return [{"role": "system", "content": _TOOLS_HEADING, "tools": tools}, *messages]

    def _tools_as_text(self) -> str:
        lines = [_TOOLS_HEADING]
        lines += [json.dumps(function, ensure_ascii=False) for function in self._functions]
        if self.chat.tool_name:
            lines.append(_CALL_NAMED_TOOL.format(name=self.chat.tool_name))
        elif self.chat.tool_choice == _REQUIRED:
            lines.append(_CALL_ANY_TOOL)
        text: str = self._mark_untrusted("\n".join(lines))
        return text

    def _apply_template(self, messages: list[Message]) -> str:
        if not self.chat.continue_final_message:
            return self._template.render(messages, self._variables)
        # The space after the marker shows whether the template trims the end of a message.
        *earlier, final = messages
        final = final | {"content": f"{final['content']}{_END_OF_MESSAGE} "}
        rendered = self._template.render([*earlier, final], self._variables)
        prompt, marker, rest = rendered.rpartition(_END_OF_MESSAGE)
        if not marker:
            raise RequestError("The chat template leaves out the final message.", "messages")
        template_trims = not rest.startswith(" ")
        return prompt.rstrip() if template_trims else prompt

    def _template_message(self, given: inference_pb2.ChatMessage, arguments: _Arguments) -> Message:
        """Returns a message in the form that chat templates expect."""
        role = given.role
        if role == "developer" and not self._knows_developer_role:
            role = "system"  # Most templates know only this older name of OpenAI's for the role.
        fields: Message = {"role": role}
        if given.name:
            fields["name"] = given.name
        if given.tool_call_id:
            fields["tool_call_id"] = given.tool_call_id
        if given.tool_calls:
            fields["tool_calls"] = [_past_call(call, arguments) for call in given.tool_calls]
        fields = self._mark_untrusted(fields)

        texts = {"content": given.content}
        if given.HasField("reasoning"):
            texts |= dict.fromkeys(_REASONING_KEYS, given.reasoning)
        if given.is_untrusted or role not in _TRUSTED_ROLES:
            texts = self._mark_untrusted(texts)
        return {**fields, **texts}


def _check_sizes(chat: inference_pb2.Chat, model: ServedModel) -> None:
    if not chat.messages:
        raise RequestError("messages must not be empty.", "messages")
    limits.check_size("messages", len(chat.messages), limits.MESSAGES)
    limits.check_size("tools", len(chat.tools), limits.TOOLS)
    schema_chars = sum(len(tool.parameters_json) for tool in chat.tools)
    limits.check_size("tools", schema_chars, limits.SCHEMA_CHARS, "characters of schemas")

    # The remaining checks bound what takes many times its size once parsed, marked or rendered.
    serialized = chat.SerializeToString()
    if len(serialized) > limits.CHAT_BYTES:
        raise RequestError(
            f"The prompt is too long: the chat has {len(serialized)} bytes, and the limit is "
            f"{limits.CHAT_BYTES}.",
            "messages",
            "context_length_exceeded",
        )
    max_controls = limits.CONTROL_SPELLINGS
    if model.escaper.count(serialized.decode(errors="ignore"), max_controls) > max_controls:
        raise RequestError(f"The chat spells more than {max_controls} control tokens.", "messages")
    json_values = 0
    for message in chat.messages:
        for call in message.tool_calls:
            json_values += 1 + sum(call.arguments.count(character) for character in ",[{")
            limits.check_size(
                "messages", json_values, limits.ARGUMENT_VALUES, "commas and brackets in tool calls"
            )


def _variants_with_text(
    messages: list[Message], text: str, omitted: set[int]
) -> Iterator[list[Message]]:
    """Yields copies of the chat that have `text` in different places, with the best one first."""
    first, *rest = messages
    if first["role"] in SYSTEM_ROLES:
        yield [first | {"content": paragraphs(first["content"], text)}, *rest]
    else:
        yield [{"role": "system", "content": text}, *messages]
        yield [first | {"content": paragraphs(text, first["content"])}, *rest]
    target = _target_for_system_text(messages, omitted)
    if target is not None and target > 0:  # The first message has been tried above.
        changed = messages[target] | {"content": paragraphs(text, messages[target]["content"])}
        yield [*messages[:target], changed, *messages[target + 1 :]]


def _target_for_system_text(messages: list[Message], omitted: set[int]) -> int | None:
    """Returns the index of the last system message that is rendered, or else the last user's."""
    rendered = [
        index
        for index, message in enumerate(messages)
        if index not in omitted and message["content"].strip()
    ]
    for roles in (SYSTEM_ROLES, ("user",)):
        for index in reversed(rendered):
            if messages[index]["role"] in roles:
                return index
    return None


def _calls_as_text(calls: list[dict[str, Any]]) -> str:
    """Returns past calls in the form that a model is made to write when a call is required."""
    return json.dumps([call["function"] for call in calls], ensure_ascii=False)


def _function_of(tool: inference_pb2.Tool) -> dict[str, Any]:
    if not (0 < len(tool.name) <= limits.NAME_CHARS and tool.name.isprintable()):
        raise RequestError(f"{tool.name[:100]!r} cannot be a tool's name.", "tools")
    function: dict[str, Any] = {"name": tool.name}
    if tool.HasField("description"):
        function["description"] = tool.description
    if tool.parameters_json:
        function["parameters"] = limits.parse_json_object("tools", tool.parameters_json)
    return function


def _past_call(call: inference_pb2.ToolCall, form: _Arguments) -> dict[str, Any]:
    arguments: Any = call.arguments or "{}"
    if form is not _Arguments.TEXT:
        with suppress(ValueError):  # A model wrote the arguments, so they need not be JSON.
            arguments = from_json(arguments, allow_inf_nan=False)
    if form is _Arguments.OBJECTS and not isinstance(arguments, dict):
        arguments = {}
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}

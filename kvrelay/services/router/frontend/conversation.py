"""A chat's messages and tools, as the text that the model's template makes of them."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.omissions import Message, find_omissions

_SYSTEM_ROLES = ("system", "developer")
# The application writes these itself, and may use the model's markup on purpose.
_TRUSTED_ROLES = (*_SYSTEM_ROLES, "assistant")
_KNOWS_DEVELOPER = re.compile("['\"]developer['\"]")
_END_OF_MESSAGE = "kvrelayEndOfFinalMessage"  # shows where the template must be cut
_OFFER = "You can call these tools:"
_DEMAND_ANY = 'Reply with a JSON list of calls: [{"name": ..., "arguments": {...}}]'
_DEMAND_NAMED = "Reply with the arguments for {name}, as a JSON object."


class Conversation:
    def __init__(self, chat: inference_pb2.Chat, model: ServedModel, *, guarded: bool) -> None:
        """If `guarded`, the text is for model.guard to encode."""
        if not chat.messages:
            raise RequestError("messages must not be empty.", "messages")
        limits.check_size("messages", len(chat.messages), limits.MESSAGES)
        limits.check_size("tools", len(chat.tools), limits.TOOLS)
        size = sum(len(tool.parameters_json) for tool in chat.tools)
        limits.check_size("tools", size, limits.SCHEMA_CHARS, "characters of schemas")
        _check_expansion(chat, model)
        self.chat, self._model = chat, model
        self._mark: Callable[[Any], Any] = model.guard.mark if guarded else lambda value: value
        self._has_developer = bool(_KNOWS_DEVELOPER.search(model.files.chat_template))
        self._tools = [_tool(tool) for tool in chat.tools]
        self.schemas = {t["function"]["name"]: t["function"].get("parameters") for t in self._tools}
        self._template = model.tool_template if self._tools else model.template
        self._variables = self._template_variables()
        self.text = self._render()

    def opens_reasoning(self, opener: str, closer: str) -> bool | None:
        """Whether the prompt leaves the reasoning open, has closed it, or lets the model choose."""
        if self.chat.continue_final_message:
            said = self.chat.messages[-1].content
            if said.strip():
                return said.rfind(opener) > said.rfind(closer)
        ending = self.text.rstrip()
        return True if ending.endswith(opener) else False if ending.endswith(closer) else None

    def _template_variables(self) -> dict[str, Any]:
        chat = self.chat
        if chat.continue_final_message and chat.add_generation_prompt:
            raise RequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                "continue_final_message",
            )
        prompts = chat.add_generation_prompt or not chat.HasField("add_generation_prompt")
        given = limits.json_object("chat_template_kwargs", chat.template_kwargs_json or "{}")
        variables: dict[str, Any] = {
            "add_generation_prompt": prompts and not chat.continue_final_message
        }
        variables |= self._model.template_defaults | given
        if "documents" in given:
            variables["documents"] = self._mark(given["documents"])
        if self._tools:
            variables["tools"] = self._mark(self._tools)
        return variables

    def _render(self) -> str:
        try:
            return self._render_completely(parse_arguments=True)
        except RequestError:
            if any(message.tool_calls for message in self.chat.messages):
                with suppress(RequestError):  # DeepSeek's templates want the arguments as text
                    return self._render_completely(parse_arguments=False)
            raise

    def _render_completely(self, parse_arguments: bool) -> str:
        """What the template would leave out is written into the messages, or refused."""
        messages = [self._message(message, parse_arguments) for message in self.chat.messages]
        omitted = find_omissions(self._template, messages, self._variables)
        if omitted.documents:
            raise RequestError(
                "This model's chat template leaves out documents. Put them in a message.",
                "documents",
            )
        self._move_system_texts(messages, omitted.contents)
        for index in omitted.tool_calls:
            message = messages[index]
            message["content"] = _paragraphs(message["content"], _as_text(message["tool_calls"]))
        chat = self.chat
        may_call = chat.tool_name or chat.tool_choice != inference_pb2.TOOL_CHOICE_NONE
        if omitted.tools and self._tools and may_call:
            return self._render_with_tools_as_text(messages, omitted.contents)
        return self._apply_template(messages)

    def _move_system_texts(self, messages: list[Message], omitted: list[int]) -> None:
        """Adds the text of each omitted system message to a message that the template writes.

        Mistral's template writes the system message only if a user's message is the last, and
        DeepSeek's keeps only the last system message. The omitted messages stay in the list, so
        that the template treats every other as it did.
        """
        # A template that knows the user's role and still skips a turn does so on purpose.
        moved = [index for index in omitted if messages[index]["role"] != "user"]
        if not moved:
            return
        for index in moved:
            if messages[index]["role"] not in _SYSTEM_ROLES:
                raise self._left_out(index)
        host = _host_of_system_texts(messages, set(omitted))
        if host is None:
            raise self._left_out(moved[0])
        order = [*moved, host]
        if messages[host]["role"] in _SYSTEM_ROLES:
            order.sort()
        messages[host]["content"] = _paragraphs(*(messages[index]["content"] for index in order))

    def _left_out(self, index: int) -> RequestError:
        return RequestError(
            f"This model's chat template leaves out messages[{index}], whose role is "
            f"{self.chat.messages[index].role[:100]!r}. Put its text in a user's message.",
            "messages",
        )

    def _render_with_tools_as_text(self, messages: list[Message], omitted: list[int]) -> str:
        """They go into the system message, or into a user's if the template writes none."""
        lines = [_OFFER]
        lines += [json.dumps(tool["function"], ensure_ascii=False) for tool in self._tools]
        if self.chat.tool_name:
            lines.append(_DEMAND_NAMED.format(name=self.chat.tool_name))
        elif self.chat.tool_choice == inference_pb2.TOOL_CHOICE_REQUIRED:
            lines.append(_DEMAND_ANY)
        offer = self._mark("\n".join(lines))

        first, *rest = messages
        if first["role"] in _SYSTEM_ROLES:
            placements = [[first | {"content": _paragraphs(first["content"], offer)}, *rest]]
        else:
            placements = [
                [{"role": "system", "content": offer}, *messages],
                [first | {"content": _paragraphs(offer, first["content"])}, *rest],
            ]
        host = _host_of_system_texts(messages, set(omitted))
        if host:  # the first message has been tried
            placed = list(messages)
            placed[host] = placed[host] | {"content": _paragraphs(offer, placed[host]["content"])}
            placements.append(placed)
        for placed in placements[:-1]:
            with suppress(RequestError):
                if offer in (text := self._apply_template(placed)):
                    return text
        if offer in (text := self._apply_template(placements[-1])):
            return text
        raise RequestError(
            "This model's chat template has no place for tools. "
            "Start the server with a --chat-template that lists them.",
            "tools",
        )

    def _apply_template(self, messages: list[Message]) -> str:
        if not self.chat.continue_final_message:
            return self._template.render(messages, self._variables)
        # The blank after the marker shows whether the template trims the end of a message.
        *earlier, final = messages
        final = final | {"content": f"{final['content']}{_END_OF_MESSAGE} "}
        rendered = self._template.render([*earlier, final], self._variables)
        text, found, after = rendered.rpartition(_END_OF_MESSAGE)
        if not found:
            raise RequestError("The chat template leaves out the final message.", "messages")
        return text if after.startswith(" ") else text.rstrip()

    def _message(self, given: inference_pb2.ChatMessage, parse_arguments: bool) -> dict[str, Any]:
        # `developer` is OpenAI's newer name for the role that most templates know as `system`.
        role = "system" if given.role == "developer" and not self._has_developer else given.role
        message: dict[str, Any] = {"role": role}
        message |= {key: text for key in ("name", "tool_call_id") if (text := getattr(given, key))}
        if given.tool_calls:
            message["tool_calls"] = [_call(call, parse_arguments) for call in given.tool_calls]
        words = {"content": given.content}
        if given.HasField("reasoning"):
            words |= dict.fromkeys(("reasoning", "reasoning_content", "thinking"), given.reasoning)
        return {**self._mark(message), **(words if role in _TRUSTED_ROLES else self._mark(words))}


def _check_expansion(chat: inference_pb2.Chat, model: ServedModel) -> None:
    """Bounds what takes many times its size once it is parsed, marked or rendered."""
    serialized = chat.SerializeToString()
    if len(serialized) > limits.CHAT_BYTES:
        raise RequestError(
            f"The prompt is too long: the chat has {len(serialized)} bytes, and the limit is "
            f"{limits.CHAT_BYTES}.",
            "messages",
            "context_length_exceeded",
        )
    most = limits.CONTROL_SPELLINGS
    if model.guard.count(serialized.decode(errors="ignore"), most) > most:
        raise RequestError(f"The chat spells more than {most} control tokens.", "messages")
    values = 0
    for message in chat.messages:
        for call in message.tool_calls:
            values += 1 + sum(map(call.arguments.count, ",[{"))
            limits.check_size(
                "messages", values, limits.ARGUMENT_VALUES, "commas and brackets in tool calls"
            )


def _host_of_system_texts(messages: list[Message], omitted: set[int]) -> int | None:
    """The index of the last system message that the template writes, or else of the last user's."""
    written = [
        index
        for index, message in enumerate(messages)
        if index not in omitted and message["content"].strip()
    ]
    for roles in (_SYSTEM_ROLES, ("user",)):
        for index in reversed(written):
            if messages[index]["role"] in roles:
                return index
    return None


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _as_text(calls: list[dict[str, Any]]) -> str:
    """Past calls, in the form that a model is made to write when a call is required."""
    return json.dumps([call["function"] for call in calls], ensure_ascii=False)


def _tool(given: inference_pb2.Tool) -> dict[str, Any]:
    if not (0 < len(given.name) <= limits.NAME_CHARS and given.name.isprintable()):
        raise RequestError(f"{given.name[:100]!r} cannot be a tool's name.", "tools")
    function: dict[str, Any] = {"name": given.name}
    if given.HasField("description"):
        function["description"] = given.description
    if given.parameters_json:
        function["parameters"] = limits.json_object("tools", given.parameters_json)
    return {"type": "function", "function": function}


def _call(given: inference_pb2.ToolCall, parse_arguments: bool) -> dict[str, Any]:
    arguments = given.arguments or "{}"
    if parse_arguments:
        with suppress(ValueError):  # a model once wrote them, so they may be anything
            arguments = from_json(arguments, allow_inf_nan=False)
    function = {"name": given.name, "arguments": arguments}
    return {"id": given.id, "type": "function", "function": function}

"""Translates Anthropic's messages, which are lists of blocks, into the router's chat."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, groupby
from typing import Literal, Self

from pydantic import Field, model_validator

from kvrelay.errors import RequestError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.apis.anthropic.blocks import (
    Block,
    Content,
    InlineTool,
    OpaqueBlock,
    TextBlock,
    ThinkingBlock,
    ToolChangeBlock,
    ToolReferenceBlock,
    ToolResultBlock,
    ToolUseBlock,
    UnreadableBlock,
)
from kvrelay.services.gateway.apis.anthropic.tools import ToolDefinition
from kvrelay.services.gateway.bodies import JsonObject
from kvrelay.services.gateway.notices import warn_once

Effort = Literal["low", "medium", "high", "xhigh", "max"]

# Claude Code begins its system prompt with this line, whose value differs in every request.
_BILLING_HEADER = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_BLOCK_SEPARATOR = "\n"  # as between the text parts of a chat completion's message
_ERROR_PREFIX = "Error: "  # Chat templates have no field for a result's failure.
_ASSISTANTS_BLOCKS = (ThinkingBlock, ToolUseBlock, OpaqueBlock)


class TurnConfig(JsonObject):
    effort: Effort | None = None


class InputMessage(JsonObject):
    role: Literal["user", "assistant", "system"]
    content: Content = Field(default=[])
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: TurnConfig = TurnConfig()

    @model_validator(mode="after")
    def _check_blocks(self) -> Self:
        if "content" not in self.model_fields_set and not self.output_config.effort:
            raise ValueError("a message needs content")
        # A client sends a tool's image again in every turn, so a refusal would end its session.
        is_from_tools = any(isinstance(block, ToolResultBlock) for block in self.content)
        for index, block in enumerate(self.content):
            if not self._may_hold(block):
                raise ValueError(
                    f"content.{index} has the type {block.type!r}, "
                    f"which cannot go with the role {self.role!r}"
                )
            if isinstance(block, UnreadableBlock) and not is_from_tools:
                raise ValueError(
                    f"content.{index} is not text, and no such {block.type} is supported"
                )
        return self

    def _may_hold(self, block: Block) -> bool:
        if isinstance(block, TextBlock):
            return True
        if isinstance(block, ToolChangeBlock):
            return self.role == "system"
        return self.role == ("assistant" if isinstance(block, _ASSISTANTS_BLOCKS) else "user")


def tools_on_offer(
    declared: list[ToolDefinition], messages: list[InputMessage]
) -> list[ToolDefinition]:
    """Returns the tools that are left after the messages' additions and removals."""
    inline: dict[str, ToolDefinition] = {}
    removed: set[str] = set()
    for block in chain.from_iterable(message.content for message in messages):
        if not isinstance(block, ToolChangeBlock):
            continue
        if block.type == "tool_removal":
            removed.add(block.tool_name)
        else:
            removed.discard(block.tool_name)
            if isinstance(block.tool, InlineTool):
                inline[block.tool_name] = block.tool.definition
    tools = [*(tool for tool in declared if tool.name not in inline), *inline.values()]
    return [tool for tool in tools if tool.name not in removed]


class ChatWriter:
    """Adds a request's system prompt and messages to the router's chat."""

    def __init__(self, chat: inference_pb2.Chat, deferred: Mapping[str, ToolDefinition]) -> None:
        self._chat = chat
        self._undescribed_tools = dict(deferred)

    def write(self, system: list[TextBlock], messages: list[InputMessage]) -> None:
        """Adds a turn for each run of messages that have one role."""
        chat = self._chat
        self._add_system_turn(system)
        for role, run in groupby(_without_cleared(messages), key=lambda message: message.role):
            blocks = [block for message in run for block in message.content]
            if role == "system":
                self._add_system_turn(blocks)
            elif role == "user":
                self._add_user_turn(blocks)
            else:
                _add_assistant_turn(chat, blocks)
        if chat.messages and chat.messages[-1].role == "assistant":
            _continue_final_turn(chat)

    def _add_system_turn(self, blocks: Sequence[Block]) -> None:
        texts = (_BILLING_HEADER.sub("", self._text_of(block)) for block in blocks)
        if content := _BLOCK_SEPARATOR.join(filter(None, texts)):
            # A tool's name and definition may come from a third party, such as an MCP server.
            has_tools = any(isinstance(block, ToolChangeBlock) for block in blocks)
            self._chat.messages.add(role="system", content=content, is_untrusted=has_tools)

    def _add_user_turn(self, blocks: list[Block]) -> None:
        """Adds the tools' results first, because templates expect them right after the calls."""
        texts = []
        for block in blocks:
            if isinstance(block, ToolResultBlock):
                self._add_result(block)
            else:
                texts.append(self._text_of(block))
        if texts or not blocks:
            self._chat.messages.add(role="user", content=_BLOCK_SEPARATOR.join(texts))

    def _add_result(self, result: ToolResultBlock) -> None:
        text = _BLOCK_SEPARATOR.join(map(self._text_of, result.content))
        content = _ERROR_PREFIX + text if result.has_failed else text
        self._chat.messages.add(role="tool", tool_call_id=result.tool_use_id, content=content)

    def _text_of(self, block: Block) -> str:
        """The first block that offers a deferred tool also gets the tool's definition."""
        assert not isinstance(block, (*_ASSISTANTS_BLOCKS, ToolResultBlock))
        if isinstance(block, ToolReferenceBlock | ToolChangeBlock):
            tool = self._undescribed_tools.pop(block.tool_name, None)
            if tool is not None:
                return f"{block.text}\n{tool.as_text()}"
        return block.text


def _without_cleared(messages: list[InputMessage]) -> list[InputMessage]:
    """Leaves out the system messages that were meant only for an earlier turn."""
    user_indices = (index for index, message in enumerate(messages) if message.role == "user")
    last_user_index = max(user_indices, default=-1)
    return [
        message
        for index, message in enumerate(messages)
        if message.role != "system" or message.clear_at == "never" or index > last_user_index
    ]


def _add_assistant_turn(chat: inference_pb2.Chat, blocks: list[Block]) -> None:
    message = chat.messages.add(role="assistant")
    texts = []
    reasonings = []
    follows_text = False
    for block in blocks:
        if isinstance(block, TextBlock):
            # Texts with another block between them are one reply's text, which a call interrupted.
            texts.append(_BLOCK_SEPARATOR + block.text if follows_text else block.text)
        elif isinstance(block, ThinkingBlock):
            reasonings.append(block.reasoning)
        elif isinstance(block, ToolUseBlock):
            message.tool_calls.add(id=block.id, name=block.name, arguments=block.arguments)
        else:
            warn_once(f"A request has a block of type {block.type!r}, which is left out.")
        follows_text = isinstance(block, TextBlock)
    message.content = "".join(texts)
    if any(reasonings):
        message.reasoning = "".join(reasonings)


def _continue_final_turn(chat: inference_pb2.Chat) -> None:
    """Makes the assistant's final turn the beginning of the reply."""
    final = chat.messages[-1]
    if final.tool_calls:
        message = "messages ends with a tool_use block, which needs a tool_result after it."
        raise RequestError(message, "messages")
    if final.content or final.reasoning:
        chat.continue_final_message = True
    else:
        del chat.messages[-1]

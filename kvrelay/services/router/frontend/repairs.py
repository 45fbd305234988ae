"""Other shapes of a chat, for a template that refuses the one that the client has sent.

An agent cannot change how it lays out its chat, so a refusal would stop it for good. Each repair
returns the messages in their new shape, and may change those that it is given.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator

from kvrelay.proto.v1.inference_pb2 import Chat
from kvrelay.text.history import Message, rewrite_calls

Repair = Callable[[list[Message]], list[Message]]

SYSTEM_ROLES = ("system", "developer")


def repairs_to_try(chat: Chat) -> Iterator[tuple[Repair, ...]]:
    """Yields each set of the repairs that would change this chat, from none to all."""
    roles = [message.role for message in chat.messages]
    continues_system_message = chat.continue_final_message and roles[-1] in SYSTEM_ROLES
    turns = [role for role in roles if role not in SYSTEM_ROLES]
    repairs: list[Repair] = []
    if any(role in SYSTEM_ROLES for role in roles[1:]) and not continues_system_message:
        repairs.append(_with_one_system_message)
    if ("user", "user") in itertools.pairwise(turns):
        repairs.append(_with_users_messages_joined)
    if any(len(message.tool_calls) > 1 for message in chat.messages):
        repairs.append(_with_single_calls)
    for count in range(len(repairs) + 1):
        yield from itertools.combinations(repairs, count)


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def append_reminders(
    messages: list[Message], candidates: Iterable[int], unusable: set[int]
) -> set[int]:
    """Adds each reminder among `candidates` to the message before it, and returns their indices.

    A reminder is a system message that an agent puts after a user or tool message, once the model
    has replied. Moved to the chat's start, each new reminder would invalidate the cached prefix.
    """
    wanted = set(candidates)
    placed = set()
    has_reply = False
    target = None
    for index, message in enumerate(messages):
        role = message["role"]
        if role == "assistant":
            has_reply = True
        if role not in SYSTEM_ROLES:
            is_usable = has_reply and role != "assistant" and index not in unusable
            target = message if is_usable else None
        elif target and index in wanted:
            target["content"] = paragraphs(target["content"], message["content"])
            placed.add(index)
    return placed


def _with_one_system_message(messages: list[Message]) -> list[Message]:
    """Joins all system texts at the start, which is the only place that Qwen3.5 allows them."""
    placed = append_reminders(messages, range(len(messages)), unusable=set())
    messages = [message for index, message in enumerate(messages) if index not in placed]
    system_messages = [message for message in messages if message["role"] in SYSTEM_ROLES]
    if not system_messages:
        return messages
    first = system_messages[0]
    first["role"] = "system"
    first["content"] = paragraphs(*(message["content"] for message in system_messages))
    return [first, *(message for message in messages if message["role"] not in SYSTEM_ROLES)]


def _with_users_messages_joined(messages: list[Message]) -> list[Message]:
    """Codex begins with two user messages, and Gemma's and Mistral's roles must alternate."""
    joined = []
    for is_user, group in itertools.groupby(messages, lambda message: message["role"] == "user"):
        run = list(group)
        if is_user:
            run[0]["content"] = paragraphs(*(message["content"] for message in run))
            del run[1:]
        joined += run
    return joined


def _with_single_calls(messages: list[Message]) -> list[Message]:
    """Llama 3's template refuses a message with two calls, though the model may write one."""

    def split(message: Message, results_by_call: list[list[Message]]) -> Iterator[Message]:
        for call, results in zip(message["tool_calls"], results_by_call, strict=True):
            message["tool_calls"] = [call]
            yield message
            yield from results
            message = {"role": message["role"], "content": ""}

    return list(rewrite_calls(messages, split))

"""Shortens a chat that is too long for the context, by dropping its oldest turns.

The tools, the system messages at the chat's start and the last user's message always stay. A call
is dropped only together with its results, and the first turn that stays is a user's, because
templates refuse other chats.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from kvrelay.proto.v1.inference_pb2 import Chat, ChatMessage, SamplingParams
from kvrelay.services.router.frontend.conversation import Conversation
from kvrelay.services.router.frontend.prompts import TextEncoder
from kvrelay.services.router.frontend.repairs import SYSTEM_ROLES

# These are shares of the context.
_DEFAULT_REPLY_SHARE = 0.25
_MAX_REPLY_SHARE = 0.5  # Clients fill in a max_tokens that suits far longer contexts.
# A chat loses turns in steps of this many bytes for each token of the context. That is about an
# eighth of the context in English. Between two steps, its requests find their prefix in the cache.
_STEP_BYTES_PER_TOKEN = 0.5


def without_old_turns(
    chat: Chat,
    render: Callable[[Chat], Conversation],
    encoder: TextEncoder,
    sampling: SamplingParams,
    max_model_len: int,
) -> Conversation:
    """Returns as much of the chat as leaves room for a reply, or else the least that it can."""
    max_prompt_tokens = max_model_len - _room_for_reply(sampling, max_model_len)
    whole = render(chat)
    if encoder.has_at_most(whole.text, max_prompt_tokens):
        return whole
    cuts = _possible_cuts(chat.messages, step_bytes=_STEP_BYTES_PER_TOKEN * max_model_len)
    if not cuts:
        return whole

    def fits(cut: int) -> bool:
        return encoder.has_at_most(render(_shortened(chat, cut)).text, max_prompt_tokens)

    first_that_fits = bisect_left(cuts, True, hi=len(cuts) - 1, key=fits)
    return render(_shortened(chat, cuts[first_that_fits]))


def _room_for_reply(sampling: SamplingParams, max_model_len: int) -> int:
    if sampling.HasField("max_tokens"):
        return max(1, min(sampling.max_tokens, int(_MAX_REPLY_SHARE * max_model_len)))
    return int(_DEFAULT_REPLY_SHARE * max_model_len)


def _possible_cuts(messages: Sequence[ChatMessage], step_bytes: float) -> list[int]:
    """Returns the indices at which the chat may go on. The last one leaves the shortest chat."""
    last_user_index = _last_user_index(messages)
    cuts = []
    last_turn_start = None
    bytes_since_cut = 0
    for index in range(_opening_length(messages), len(messages)):
        message = messages[index]
        turn_role = "user" if index <= last_user_index else "assistant"
        if message.role == turn_role:
            last_turn_start = index
            if bytes_since_cut >= step_bytes:
                cuts.append(index)
                bytes_since_cut = 0
        bytes_since_cut += message.ByteSize()
    if last_turn_start is not None and last_turn_start not in cuts:
        cuts.append(last_turn_start)
    return cuts


def _shortened(chat: Chat, cut: int) -> Chat:
    shortened = Chat()
    shortened.CopyFrom(chat)
    opening_length = _opening_length(chat.messages)
    last_user_index = _last_user_index(chat.messages)
    if 0 <= last_user_index < cut:  # An agent has gone on for many turns with one task.
        del shortened.messages[last_user_index + 1 : cut]
        del shortened.messages[opening_length:last_user_index]
    else:
        del shortened.messages[opening_length:cut]
    return shortened


def _opening_length(messages: Sequence[ChatMessage]) -> int:
    """Returns the number of system messages with which the chat begins."""
    others = (index for index, message in enumerate(messages) if message.role not in SYSTEM_ROLES)
    return next(others, len(messages))


def _last_user_index(messages: Sequence[ChatMessage]) -> int:
    indices = (index for index, message in enumerate(messages) if message.role == "user")
    return max(indices, default=-1)

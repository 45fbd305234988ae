"""What a caller of Generate keeps and decides, so that a request outlives its router.

The gateway and the Python client share this. It does no I/O and reads no clock. The message
`Resume` in inference.proto describes the protocol.
"""

import random
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from kvrelay.errors import UnavailableError
from kvrelay.proto.v1.inference_pb2 import (
    FINISH_REASON_ABORT,
    GenerateRequest,
    GenerateResponse,
)

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0
_PARTS_OF_AN_OPEN_CALL = ("call_start", "arguments")


@dataclass(frozen=True)
class ResumeLimits:
    """When a request is given up. Each limit has a name, by which an error tells of it."""

    max_resumes: int
    timeout_s: float
    max_resumes_name: str
    timeout_name: str


@dataclass(slots=True)
class _Choice:
    """What has arrived of a choice that has begun."""

    resume_key: bytes
    prompt_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0  # A delta does not update this.
    is_in_call: bool = False  # The last part that arrived belongs to a call that has not ended.
    token_ids: "array[int]" = field(default_factory=partial(array, "i"))
    output_chars: int = 0
    is_finished: bool = False


class Resumer:
    """Follows one request over all of its calls.

    A method raises UnavailableError, with a message for the user, when the request must fail.
    """

    def __init__(
        self, request_id: str, choice_count: int, limits: ResumeLimits, now_s: float
    ) -> None:
        self.request_id = request_id
        self.lost_routers = 0
        self.unanswered_calls = 0  # The caller counts those that no router has taken up.
        self.is_waiting = False  # It has lost a router or been refused, and had no output since.
        self.is_aborted = False
        self._open_choices = choice_count
        self._choice_count = choice_count
        self._limits = limits
        self._choices: dict[int, _Choice] = {}
        self._blamed_losses = 0
        self._attempts = 0
        self._began_at_s = now_s
        self._waiting_since_s = now_s
        self._next_pause_s = _FIRST_PAUSE_S

    @property
    def is_complete(self) -> bool:
        return self._open_choices == 0

    # What arrives. The caller must pass on exactly what it adds here.

    def add_output(self, output: GenerateResponse) -> None:
        if self.is_waiting:
            self._end_wait(output)
        choice = self._choices.get(output.index)
        if choice is None:
            usage = output.usage
            choice = _Choice(output.resume_key, usage.prompt_tokens, usage.cached_tokens)
            self._choices[output.index] = choice
            self.request_id = self.request_id or output.request_id
        if output.finish_reason:
            choice.is_finished = True
            del choice.token_ids[:]
            self._open_choices -= 1
            if output.finish_reason == FINISH_REASON_ABORT:
                self.is_aborted = True
        else:
            choice.token_ids.extend(output.token_ids)
            choice.output_chars += output_chars(output)
            if output.parts:
                choice.is_in_call = output.parts[-1].WhichOneof("kind") in _PARTS_OF_AN_OPEN_CALL
            choice.reasoning_tokens = max(choice.reasoning_tokens, output.usage.reasoning_tokens)

    def add_delta(self, index: int, token_id: int, chars: int) -> None:
        """Adds one token of a choice that has begun, with the length of its text and reasoning."""
        choice = self._choices[index]
        choice.token_ids.append(token_id)
        choice.output_chars += chars

    def _end_wait(self, output: GenerateResponse) -> None:
        if self._choices and not output.resume_key:
            # A router that does not know the field `resume` starts the reply again.
            raise UnavailableError(
                "The request lost its router, and the next one is of a release that cannot "
                "resume it. Send the request again."
            )
        self.is_waiting = False

    # What goes wrong.

    def on_router_lost(self, now_s: float, *, was_stopped: bool = False) -> None:
        """Counts the loss of a router that had taken the request up.

        The request may have killed that router, unless the router was told to stop.
        """
        limits = self._limits
        self.lost_routers += 1
        if not was_stopped:
            self._blamed_losses += 1
        if self._blamed_losses > limits.max_resumes or limits.max_resumes == 0:
            routers = "its router" if self.lost_routers == 1 else f"{self.lost_routers} routers"
            raise UnavailableError(
                f"The request lost {routers}, and {limits.max_resumes_name} is "
                f"{limits.max_resumes}."
            )
        self._begin_wait(now_s)

    def pause_s(self, now_s: float, problem: str) -> float:
        """Returns how long to wait before the next call, after one that no router took up.

        Pauses are random, so that the requests of a lost router do not all come back together.
        """
        if not self.is_waiting:
            self._begin_wait(now_s)
        limits = self._limits
        left_s = self._waiting_since_s + limits.timeout_s - now_s
        if left_s <= 0:
            raise UnavailableError(
                f"No router took the request within {limits.timeout_s:g} s "
                f"({limits.timeout_name}). {problem}"
            )
        pause_s = random.uniform(self._next_pause_s / 2, self._next_pause_s)
        self._next_pause_s = min(2 * self._next_pause_s, _LONGEST_PAUSE_S)
        return min(pause_s, left_s)

    def count_wait_from(self, time_s: float) -> None:
        """Restarts the timeout at a time when the wait was seen to be worthwhile."""
        self._waiting_since_s = max(self._waiting_since_s, time_s)

    def _begin_wait(self, now_s: float) -> None:
        self.is_waiting = True
        self._waiting_since_s = now_s
        self._next_pause_s = _FIRST_PAUSE_S

    # What to send.

    def additions(self, now_s: float) -> GenerateRequest:
        """Returns the fields to merge into the original request, for the next call."""
        additions = GenerateRequest()
        if not self.lost_routers:
            return additions
        self._attempts += 1
        additions.request_id = self.request_id
        additions.resume.attempt = self._attempts
        additions.resume.elapsed_s = now_s - self._began_at_s
        for index, choice in self._choices.items():
            additions.resume.choices.add(
                index=index,
                resume_key=choice.resume_key,
                is_finished=choice.is_finished,
                token_ids=choice.token_ids,
                output_chars=choice.output_chars,
            )
        return additions

    def aborted_endings(self) -> Iterator[GenerateResponse]:
        """Yields the last output of each open choice, for an aborted request that has no router."""
        for index in range(self._choice_count):
            choice = self._choices.get(index)
            if choice and choice.is_finished:
                continue
            ending = GenerateResponse(
                request_id=self.request_id, index=index, finish_reason=FINISH_REASON_ABORT
            )
            if choice:
                ending.usage.prompt_tokens = choice.prompt_tokens
                ending.usage.cached_tokens = choice.cached_tokens
                ending.usage.reasoning_tokens = choice.reasoning_tokens
                ending.usage.completion_tokens = len(choice.token_ids)
                if choice.is_in_call:
                    ending.parts.add(call_end={"is_broken": True})
            yield ending


def count_choices(request: GenerateRequest) -> int:
    """Returns at least 1, so that a request that asks for none is still sent, and refused."""
    return max(1, len(request.prompts.prompts)) * max(1, request.sampling.n)


def output_chars(output: GenerateResponse) -> int:
    """Returns what an output adds to `ChoiceProgress.output_chars`."""
    chars = len(output.text) + len(output.reasoning)
    for part in output.parts:
        chars += len(part.text) + len(part.reasoning) + len(part.arguments)
    for call in output.tool_calls:
        chars += len(call.arguments)
    return chars

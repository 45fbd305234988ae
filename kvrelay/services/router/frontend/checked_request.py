"""A request that has passed every check, and has every default filled in.

Only the input processor makes one. Everything after it takes this type and never the client's
message, so the type checker keeps unchecked input away from routing, workers and output.
"""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from kvrelay.proto.v1 import generation_pb2
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.structure import ReplyStructure


@dataclass(frozen=True, kw_only=True)
class CheckedPrompt:
    """One prompt of a request."""

    # The token ids stay in this message, where they take a fraction of a Python list's memory.
    first_choice: generation_pb2.Request
    echo: str  # the text to send back; empty unless the client asked for it


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The parts of a request that the router applies to the reply, and that workers never see."""

    stop_strings: tuple[str, ...]
    stop_token_ids: frozenset[int]  # the client's own, without the model's EOS tokens
    min_tokens: int
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    continues_prompt: bool  # the reply's text joins the prompt's, so a leading space is kept
    prompt_only: bool  # max_tokens is 0: the client wants only the echo or the prompt logprobs
    return_logprobs: bool
    return_prompt_logprobs: bool
    return_prompt_token_ids: bool
    return_timeline: bool
    return_parts: bool
    is_streamed: bool


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a router has added to a request. With the same origin, another gives the same reply."""

    seed: int
    local_time: datetime  # what the chat template is told
    digest: bytes  # covers the model, the prompts' tokens and the sampling parameters


@dataclass(frozen=True, kw_only=True)
class ResumedChoice:
    """What the client has already received of one choice."""

    is_finished: bool
    token_ids: Sequence[int]
    output_chars: int | None  # None if the client has not counted them
    cached_tokens: int
    arithmetic: str


@dataclass(frozen=True, kw_only=True)
class CheckedResume:
    """What happened to a request on other routers. The defaults describe a new request."""

    attempt: int = 0
    elapsed_s: float = 0.0
    choices: Mapping[int, ResumedChoice] = field(default_factory=dict)  # those that have begun

    @property
    def finished_count(self) -> int:
        return sum(choice.is_finished for choice in self.choices.values())


@dataclass(frozen=True, kw_only=True)
class CheckedRequest:
    """A client's request. It has `n` choices for each prompt, numbered prompt by prompt."""

    id: str  # the client's request_id, or a random one
    model: ServedModel
    model_name: str  # the name that the response gives
    prompts: tuple[CheckedPrompt, ...]
    n: int
    structure: ReplyStructure
    output: OutputOptions
    origin: Origin
    resume: CheckedResume

    @property
    def choice_count(self) -> int:
        return self.n * len(self.prompts)

    def prompt_of(self, choice_index: int) -> CheckedPrompt:
        return self.prompts[choice_index // self.n]

    def worker_request(self, choice_index: int) -> generation_pb2.Request:
        """Returns what a worker is asked for this choice. The caller must not change it."""
        first = self.prompt_of(choice_index).first_choice
        sibling_number = choice_index % self.n
        if sibling_number == 0:
            return first
        sibling = generation_pb2.Request()
        sibling.CopyFrom(first)
        sibling.id = random_id()
        sibling.sampling.seed = _wrap_to_int64(first.sampling.seed + sibling_number)
        return sibling


def random_id() -> str:
    return secrets.token_hex(12)


def _wrap_to_int64(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63

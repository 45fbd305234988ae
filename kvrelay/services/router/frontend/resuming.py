"""Checks the `resume` field of a request that has lost its router, and makes the keys for it.

A router keeps nothing for another one. All that a reply depends on, beyond its request and its
tokens, is in the resume keys, which the client keeps. A key is checked like any other input.
"""

import hashlib
from collections.abc import Sequence
from datetime import datetime

from google.protobuf.message import DecodeError

from kvrelay.errors import CannotResumeError, RequestError
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.checked_request import (
    CheckedPrompt,
    CheckedResume,
    Origin,
    ResumedChoice,
)
from kvrelay.services.router.frontend.model import ServedModel

_DIGEST_BYTES = 16
_MAX_KEY_BYTES = 4096
_MAX_ELAPSED_S = 10**9
_BAD_KEY = "resume has a resume_key that no router gave for this request."
_OTHER_REPLY = (
    "The request lost its router, and cannot be resumed, because the model, its chat template, "
    "its parsers or its sampling defaults have changed. Send the request again."
)
_NO_ROOM = (
    "The request lost its router, and cannot be resumed, because its reply so far is longer than "
    "this router allows. Send the request again."
)


def earlier_origin(resume: inference_pb2.Resume) -> Origin | None:
    """Returns the origin of the reply so far, or None if no choice had begun."""
    limits.check_size("resume", len(resume.choices), limits.CHOICES, "choices")
    origins = {_origin_in(_parse_key(choice)) for choice in resume.choices}
    if len(origins) > 1:
        raise RequestError("resume has the resume_keys of different requests.", "resume")
    return origins.pop() if origins else None


def reply_digest(
    identity: bytes, model: ServedModel, prompts: Sequence[CheckedPrompt], *, is_chat: bool
) -> bytes:
    """Returns a hash of what a router adds to a request, which two routers may add differently."""
    hasher = hashlib.sha256(identity)
    if is_chat:
        hasher.update(f"{model.info.tool_call_parser} {model.info.reasoning_parser}".encode())
    for prompt in prompts:
        message = generation_pb2.Request()
        message.CopyFrom(prompt.first_choice)
        message.ClearField("id")
        message.ClearField("parent_id")
        message.ClearField("cache_salt")
        message.sampling.ClearField("seed")  # The key carries it.
        # The default max_tokens depends on which workers are connected, and changes no token.
        message.sampling.ClearField("max_tokens")
        hasher.update(message.SerializeToString())
    return hasher.digest()[:_DIGEST_BYTES]


def check_same_reply(earlier: Origin | None, origin: Origin) -> None:
    """Refuses to continue a reply with one that would have begun differently."""
    if earlier and earlier != origin:
        raise CannotResumeError(_OTHER_REPLY)


def check_resume(
    request: inference_pb2.GenerateRequest,
    prompts: Sequence[CheckedPrompt],
    n: int,
    vocab_size: int,
) -> CheckedResume:
    resume = request.resume
    limits.check_range("resume", resume.elapsed_s, 0, _MAX_ELAPSED_S, "resume.elapsed_s")
    if resume.attempt < 1:
        raise RequestError("resume.attempt must be at least 1.", "resume")
    total_tokens = sum(len(choice.token_ids) for choice in resume.choices)
    limits.check_size("resume", total_tokens, limits.BATCH_TOKENS, "tokens over all choices")

    choice_count = n * len(prompts)
    choices: dict[int, ResumedChoice] = {}
    for choice in resume.choices:
        limits.check_range("resume", choice.index, 0, choice_count - 1, "A choice's index")
        if choice.index in choices:
            raise RequestError(f"resume has the choice {choice.index} twice.", "resume")
        prompt = prompts[choice.index // n].first_choice
        choices[choice.index] = _check_choice(choice, request.sampling, prompt, vocab_size)
    if sum(choice.is_finished for choice in choices.values()) == choice_count:
        raise RequestError("Every choice in resume is finished, so nothing is left.", "resume")
    return CheckedResume(attempt=resume.attempt, elapsed_s=resume.elapsed_s, choices=choices)


def make_key(origin: Origin, *, cached_tokens: int, arithmetic: str) -> bytes:
    key = generation_pb2.ResumeKey(
        seed=origin.seed,
        local_time=origin.local_time.isoformat(),
        digest=origin.digest,
        cached_tokens=cached_tokens,
        arithmetic=arithmetic,
    )
    return key.SerializeToString()


def _check_choice(
    choice: inference_pb2.ChoiceProgress,
    params: inference_pb2.SamplingParams,
    prompt: generation_pb2.Request,
    vocab_size: int,
) -> ResumedChoice:
    key = _parse_key(choice)
    if not 0 <= key.cached_tokens <= len(prompt.prompt):
        raise RequestError(_BAD_KEY, "resume")
    if not choice.is_finished:
        _check_tokens(choice, params, prompt, vocab_size)
    return ResumedChoice(
        is_finished=choice.is_finished,
        token_ids=choice.token_ids,
        output_chars=choice.output_chars if choice.HasField("output_chars") else None,
        cached_tokens=key.cached_tokens,
        arithmetic=key.arithmetic,
    )


def _check_tokens(
    choice: inference_pb2.ChoiceProgress,
    params: inference_pb2.SamplingParams,
    prompt: generation_pb2.Request,
    vocab_size: int,
) -> None:
    token_ids = choice.token_ids
    if not token_ids:
        raise RequestError(f"resume has no token for the open choice {choice.index}.", "resume")
    if params.HasField("max_tokens"):
        limits.check_size("resume", len(token_ids), params.max_tokens, "tokens in one choice")
    if len(token_ids) > prompt.sampling.max_tokens:  # This is bounded by the context's length.
        raise CannotResumeError(_NO_ROOM)
    limits.check_token_ids("resume", token_ids, vocab_size)
    if not set(prompt.sampling.stop_token_ids).isdisjoint(token_ids):
        raise ended_already(choice.index)


def ended_already(index: int) -> RequestError:
    return RequestError(
        f"The tokens of choice {index} in resume end its reply, so it must have is_finished.",
        "resume",
    )


def _parse_key(choice: inference_pb2.ChoiceProgress) -> generation_pb2.ResumeKey:
    limits.check_size("resume", len(choice.resume_key), _MAX_KEY_BYTES, "bytes in a resume_key")
    try:
        return generation_pb2.ResumeKey.FromString(choice.resume_key)
    except DecodeError:
        raise RequestError(_BAD_KEY, "resume") from None


def _origin_in(key: generation_pb2.ResumeKey) -> Origin:
    try:
        local_time = datetime.fromisoformat(key.local_time)
    except ValueError:
        raise RequestError(_BAD_KEY, "resume") from None
    return Origin(seed=key.seed, local_time=local_time, digest=key.digest)

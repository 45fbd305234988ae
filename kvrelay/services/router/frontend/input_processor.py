"""Checks a public request once, and turns it into ones that workers can trust."""

import asyncio
import secrets
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kvrelay.config.api import RouterApiOptions
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend import limits
from kvrelay.services.router.frontend.conversation import Conversation
from kvrelay.services.router.frontend.grammar_checks import GrammarChecks
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.prompts import PromptFitter, encoder
from kvrelay.services.router.frontend.sampling import common_request, complete_sampling, constrain
from kvrelay.services.router.frontend.structure import ReplyStructure, plan_structure, whole_grammar
from kvrelay.services.runtime.work_queue import Capacity, WorkQueue

Result = TypeVar("Result")
_INLINE_BYTES = 2048  # a smaller request is quicker to do than to hand to a thread
_SMALL_BYTES = 32 << 10
_MEDIUM_BYTES = 256 << 10
_REFUSAL = "Too much text is waiting to be tokenized. Try again shortly."
# Each size of request has its own queue, so that it holds up only its like.
_SMALL = WorkQueue("small", Capacity(2048, 64 << 20, _REFUSAL), threads=2)
_MEDIUM = WorkQueue("medium", Capacity(1024, 32 << 20, _REFUSAL), returns_memory=True)
_LARGE = WorkQueue("large", Capacity(1024, 48 << 20, _REFUSAL), returns_memory=True)
_GRAMMARS = GrammarChecks()


@dataclass(frozen=True)
class Prompt:
    request: generation_pb2.Request  # of its first choice
    echo: str


@dataclass(frozen=True)
class Admitted:
    given: inference_pb2.GenerateRequest
    model: ServedModel
    prompts: Sequence[Prompt]
    n: int
    structure: ReplyStructure


async def off_the_loop(work: Callable[[], Result], size_bytes: int) -> Result:
    """For a request that has been admitted, so this is never refused."""
    return await _in_turn(work, size_bytes, held_bytes=0)


async def _if_there_is_room(work: Callable[[], Result], size_bytes: int) -> Result:
    return await _in_turn(work, size_bytes, held_bytes=size_bytes)


async def _in_turn(work: Callable[[], Result], size_bytes: int, held_bytes: int) -> Result:
    if size_bytes <= _INLINE_BYTES:
        return work()
    if size_bytes <= _SMALL_BYTES:
        queue = _SMALL
    elif size_bytes <= _MEDIUM_BYTES:
        queue = _MEDIUM
    else:
        queue = _LARGE
    return await asyncio.wrap_future(queue.submit(work, size_bytes, held_bytes))


async def admit(
    request: inference_pb2.GenerateRequest,
    model: ServedModel,
    limit: int,
    options: RouterApiOptions,
) -> Admitted:
    """`limit` is for a prompt and its reply together."""
    size_bytes = request.ByteSize()
    admitted = await _if_there_is_room(lambda: _admit(request, model, limit, options), size_bytes)
    if admitted.structure.candidates:
        await _add_grammar(admitted, size_bytes)
    return admitted


async def tokenize(
    request: inference_pb2.TokenizeRequest,
    model: ServedModel,
    limit: int,
    options: RouterApiOptions,
) -> inference_pb2.TokenizeResponse:
    def work() -> inference_pb2.TokenizeResponse:
        guarded = not options.allow_control_tokens
        text = request.text
        if request.HasField("chat"):
            text = Conversation(request.chat, model, guarded=guarded).text
        limits.check_size("prompt", len(text), limits.TOKENIZE_CHARS, "characters")
        spelled = request.return_spellings
        most = limits.TOKENIZE_SPELLINGS if spelled else limits.TOKENIZE_TOKENS
        response = inference_pb2.TokenizeResponse(max_model_len=limit)
        for ids in encoder(request, model, guarded=guarded)(text):
            if len(response.token_ids) + len(ids) > most:
                raise RequestError(
                    f"The text has more than {most} tokens, which is the limit"
                    f"{' with their spellings' if spelled else ''}. Send it in parts.",
                    "prompt",
                )
            response.token_ids.extend(ids)
            if spelled:
                response.spellings.extend(map(model.vocabulary.spelling, ids))
        return response

    return await _if_there_is_room(work, request.ByteSize())


async def detokenize(
    request: inference_pb2.DetokenizeRequest, model: ServedModel
) -> inference_pb2.DetokenizeResponse:
    def work() -> inference_pb2.DetokenizeResponse:
        ids = request.token_ids
        limits.check_size("tokens", len(ids), limits.DETOKENIZE_TOKENS)
        limits.check_token_ids("tokens", ids, model.info.vocab_size)
        text_bytes = model.vocabulary.text_bytes(ids)
        limits.check_size("tokens", text_bytes, limits.DETOKENIZE_BYTES, "bytes of text")
        return inference_pb2.DetokenizeResponse(text=model.vocabulary.decode_long(list(ids)))

    # In memory an id takes 8 bytes, however few it took in the message.
    return await _if_there_is_room(work, 8 * len(request.token_ids))


def _admit(
    request: inference_pb2.GenerateRequest,
    model: ServedModel,
    limit: int,
    options: RouterApiOptions,
) -> Admitted:
    """Does all but the grammar's trial."""
    given, guarded = request.sampling, not options.allow_control_tokens
    for name in ("request_id", "cache_salt"):
        limits.check_size(name, len(getattr(request, name)), limits.NAME_CHARS, "characters")
    common = common_request(complete_sampling(given, model, options.max_logprobs))
    common.cache_salt = request.cache_salt
    least = 0 if request.echo else 1
    if given.HasField("max_tokens") and given.max_tokens < least:
        message = f"max_tokens must be at least {least}; got {given.max_tokens}."
        raise RequestError(message, "max_tokens")
    n = given.n if given.HasField("n") else 1
    limits.check_range("n", n, 1, limits.N)
    choices = n * max(1, len(request.prompts.prompts))
    limits.check_size("prompt", choices, limits.CHOICES, "choices in all")

    conversation = None
    if request.HasField("chat"):
        if request.echo:
            raise RequestError("echo is for text and token ids, not for a chat.", "echo")
        conversation = Conversation(request.chat, model, guarded=guarded)
    structure = plan_structure(given.structured_output, conversation, model, options)
    constraint = constrain(given, model, has_grammar=bool(structure.candidates))
    if constraint is not None:
        common.constraint.CopyFrom(constraint)
    if structure.candidates and given.ignore_eos:  # nothing but EOS can follow a grammar
        common.sampling.stop_token_ids.extend(model.info.eos_token_ids)

    fitter = PromptFitter(request, model, limit, guarded)
    prompts = []
    tokens = 0
    echo_bytes = 0
    for source in [conversation.text] if conversation else _sources(request):
        ids = fitter.fit(source)
        tokens += n * len(ids)
        _check_totals(given, len(ids), tokens)
        if request.echo:
            echo_bytes += n * model.vocabulary.text_bytes(ids)
            limits.check_size("echo", echo_bytes, limits.ECHO_BYTES, "bytes over all choices")
        most = min(limit - len(ids), int(model.sampling_defaults.get("max_new_tokens", limit)))
        max_tokens = max(1, given.max_tokens) if given.HasField("max_tokens") else most
        fitter.check_room(len(ids), max_tokens)
        limits.check_range("min_tokens", given.min_tokens, 0, max_tokens)
        if request.few_messages:
            max_tokens = _unstreamed_max_tokens(given, max_tokens, choices)
        first = generation_pb2.Request(id=secrets.token_hex(12), prompt=ids)
        first.MergeFrom(common)
        first.sampling.max_tokens = max_tokens
        prompts.append(Prompt(first, _echo(request, source, ids, model)))
    return Admitted(request, model, prompts, n, structure)


async def _add_grammar(admitted: Admitted, request_bytes: int) -> None:
    structure = admitted.structure
    requests = [prompt.request for prompt in admitted.prompts]
    held_bytes = request_bytes + sum(request.ByteSize() for request in requests)
    checked = await _GRAMMARS.check(structure.candidates, held_bytes)
    structure.grammar = whole_grammar(structure, checked.verdict, admitted.model)
    size = len(structure.grammar) * admitted.n * len(requests)
    limits.check_size("the grammar", size, limits.BATCH_GRAMMAR_BYTES, "bytes over all choices")
    for request in requests:
        request.constraint.grammar = structure.grammar
        request.constraint.grammar_tier = checked.tier


def _unstreamed_max_tokens(given: inference_pb2.SamplingParams, wanted: int, choices: int) -> int:
    """A reply that is not streamed is held in memory until its last choice ends."""
    most = limits.UNSTREAMED_TOKENS // choices
    bound = f"{limits.UNSTREAMED_TOKENS} tokens"
    if given.HasField("logprobs"):
        most = min(most, limits.UNSTREAMED_LOGPROBS // (choices * (1 + given.logprobs)))
        bound = f"{limits.UNSTREAMED_LOGPROBS} logprobs, alternatives included,"
    param = "max_tokens" if given.HasField("max_tokens") else "min_tokens"
    if max(1, getattr(given, param)) > most:
        raise RequestError(
            f"A reply that is not streamed may have at most {bound} over all choices. That leaves "
            f"{most} tokens for each of these {choices}. Stream the reply, or lower {param}.",
            param,
        )
    return min(wanted, most)


def _sources(request: inference_pb2.GenerateRequest) -> Iterator[str | Sequence[int]]:
    batch = request.HasField("prompts")
    if not (request.prompts.prompts if batch else request.WhichOneof("input")):
        raise RequestError("The request has no prompt. Set text, chat or token_ids.", "prompt")
    inputs: Sequence[inference_pb2.Prompt | inference_pb2.GenerateRequest]
    inputs = request.prompts.prompts if batch else [request]
    return (one.token_ids.ids if one.HasField("token_ids") else one.text for one in inputs)


def _check_totals(given: inference_pb2.SamplingParams, length: int, tokens: int) -> None:
    limits.check_size("prompt", tokens, limits.BATCH_TOKENS, "tokens over all choices")
    if given.HasField("prompt_logprobs"):
        each = 1 + given.prompt_logprobs
        limits.check_size("prompt_logprobs", length * each, limits.PROMPT_LOGPROBS)
        limits.check_size("prompt_logprobs", tokens * each, limits.BATCH_PROMPT_LOGPROBS)


def _echo(
    request: inference_pb2.GenerateRequest,
    source: str | Sequence[int],
    ids: list[int],
    model: ServedModel,
) -> str:
    if not request.echo:
        return ""
    if isinstance(source, str) and not request.HasField("truncate_prompt_tokens"):
        return source
    return model.vocabulary.decode_long(ids)

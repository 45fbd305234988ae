"""Checks a client's request once, and turns it into a CheckedRequest.

The checks, the chat template and the tokenizer run on a thread, unless the request is small. A
grammar is then probed in a child process, because compiling it can take any amount of time.
"""

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import partial

from kvrelay.config.api import RouterApiOptions
from kvrelay.errors import RequestError
from kvrelay.proto.v1 import generation_pb2, inference_pb2
from kvrelay.services.router.frontend import limits, resuming, text_queues
from kvrelay.services.router.frontend.checked_request import (
    CheckedPrompt,
    CheckedRequest,
    CheckedResume,
    Origin,
    OutputOptions,
    random_id,
)
from kvrelay.services.router.frontend.conversation import Conversation
from kvrelay.services.router.frontend.grammar_checks import GrammarChecks
from kvrelay.services.router.frontend.model import ServedModel
from kvrelay.services.router.frontend.old_turns import without_old_turns
from kvrelay.services.router.frontend.prompts import PromptSource, PromptTokenizer, TextEncoder
from kvrelay.services.router.frontend.sampling import check_constraint, check_sampling
from kvrelay.services.router.frontend.structure import ReplyStructure, choose_structure

_GRAMMAR_CHECKS = GrammarChecks()


async def process_request(
    request: inference_pb2.GenerateRequest,
    model: ServedModel,
    max_model_len: int,
    options: RouterApiOptions,
    *,
    tenant: str = "",
    identity: bytes = b"",
) -> CheckedRequest:
    """Returns the checked request, or raises the error that the client should see.

    `tenant` stands for the client's API key, if it has one. `identity` is that of the model.
    """
    processor = _InputProcessor(request, model, max_model_len, options, tenant, identity)
    request_bytes = request.ByteSize()
    checked = await text_queues.run_or_refuse(processor.check_all_but_grammar, request_bytes)
    if checked.structure.has_grammar:
        await _add_grammar(checked, request_bytes)
    return checked


class _InputProcessor:
    """The steps that run on a thread, for one request."""

    def __init__(
        self,
        request: inference_pb2.GenerateRequest,
        model: ServedModel,
        max_model_len: int,
        options: RouterApiOptions,
        tenant: str,
        identity: bytes,
    ) -> None:
        self._request = request
        self._params = request.sampling
        self._model = model
        self._max_model_len = max_model_len
        self._options = options
        self._tenant = tenant
        self._identity = identity
        self._guard_controls = not options.allow_control_tokens
        self._n = self._params.n if self._params.HasField("n") else 1
        self._choice_count = self._n * max(1, len(request.prompts.prompts))

    def check_all_but_grammar(self) -> CheckedRequest:
        request = self._request
        model = self._model
        limits.check_size("request_id", len(request.request_id), limits.NAME_CHARS, "characters")
        limits.check_size("cache_salt", len(request.cache_salt), limits.NAME_CHARS, "characters")
        sampling = check_sampling(self._params, model, self._options.max_logprobs)
        self._check_counts()
        earlier_origin = resuming.earlier_origin(request.resume)
        if earlier_origin:
            sampling.seed = earlier_origin.seed
        local_time = earlier_origin.local_time if earlier_origin else datetime.now()
        conversation = self._render_chat(local_time)
        structure = choose_structure(
            self._params.structured_output, conversation, model, self._options
        )
        shared = self._shared_fields(sampling, structure)
        prompts = tuple(self._check_prompts(conversation, shared))
        digest = resuming.reply_digest(
            self._identity, model, prompts, is_chat=request.HasField("chat")
        )
        origin = Origin(seed=sampling.seed, local_time=local_time, digest=digest)
        resuming.check_same_reply(earlier_origin, origin)
        resume = CheckedResume()
        if request.HasField("resume"):
            resume = resuming.check_resume(request, prompts, self._n, model.info.vocab_size)
        return CheckedRequest(
            id=request.request_id or prompts[0].first_choice.id,
            model=model,
            model_name=request.model or model.info.name,
            prompts=prompts,
            n=self._n,
            structure=structure,
            output=_output_options(request, structure),
            origin=origin,
            resume=resume,
        )

    def _check_counts(self) -> None:
        params = self._params
        fewest_tokens = 0 if self._request.echo or self._request.max_tokens_is_ceiling else 1
        if params.HasField("max_tokens") and params.max_tokens < fewest_tokens:
            message = f"max_tokens must be at least {fewest_tokens}; got {params.max_tokens}."
            raise RequestError(message, "max_tokens")
        limits.check_range("n", self._n, 1, limits.N)
        limits.check_size("prompt", self._choice_count, limits.CHOICES, "choices in all")

    def _render_chat(self, local_time: datetime) -> Conversation | None:
        if not self._request.HasField("chat"):
            return None
        if self._request.echo:
            raise RequestError("echo is for text and token ids, not for a chat.", "echo")
        render = partial(
            Conversation, model=self._model, guard_controls=self._guard_controls, now=local_time
        )
        chat = self._request.chat
        if not self._request.drop_old_turns:
            return render(chat)
        encoder = TextEncoder(self._request, self._model, guard_controls=self._guard_controls)
        return without_old_turns(chat, render, encoder, self._params, self._max_model_len)

    def _shared_fields(
        self, sampling: generation_pb2.CheckedSampling, structure: ReplyStructure
    ) -> generation_pb2.Request:
        """Returns the part of the workers' message that is the same for every prompt."""
        shared = generation_pb2.Request(
            cache_salt=self._cache_salt(),
            sampling=sampling,
            constraint=check_constraint(
                self._params, self._model, has_grammar=structure.has_grammar
            ),
        )
        if structure.has_grammar and self._params.ignore_eos:
            # Only EOS can follow a finished grammar, so it has to stop the reply after all.
            shared.sampling.stop_token_ids.extend(self._model.info.eos_token_ids)
        if self._choice_count > 1:
            # Workers share their batch fairly between parent ids. The client's id could repeat.
            shared.parent_id = random_id()
        return shared

    def _cache_salt(self) -> str:
        if self._tenant and not self._options.share_cache_across_keys:
            return f"{self._tenant}:{self._request.cache_salt}"
        return self._request.cache_salt

    def _check_prompts(
        self, conversation: Conversation | None, shared: generation_pb2.Request
    ) -> Iterator[CheckedPrompt]:
        """Checks the totals after each prompt, so that an oversized batch is refused early."""
        request = self._request
        tokenizer = PromptTokenizer(
            request, self._model, self._max_model_len, guard_controls=self._guard_controls
        )
        total_tokens = 0
        total_echo_bytes = 0
        for source in _prompt_sources(request, conversation):
            token_ids = tokenizer.token_ids(source)
            total_tokens += self._n * len(token_ids)
            self._check_token_totals(len(token_ids), total_tokens)
            if request.echo:
                total_echo_bytes += self._n * self._model.vocabulary.text_bytes(token_ids)
                limits.check_size(
                    "echo", total_echo_bytes, limits.ECHO_BYTES, "bytes over all choices"
                )

            first_choice = generation_pb2.Request(id=random_id(), prompt=token_ids)
            first_choice.MergeFrom(shared)
            first_choice.sampling.max_tokens = self._max_tokens(len(token_ids), tokenizer)
            yield CheckedPrompt(first_choice=first_choice, echo=self._echo(source, token_ids))

    def _check_token_totals(self, prompt_length: int, total_tokens: int) -> None:
        limits.check_size("prompt", total_tokens, limits.BATCH_TOKENS, "tokens over all choices")
        if self._params.HasField("prompt_logprobs"):
            per_token = 1 + self._params.prompt_logprobs
            param = "prompt_logprobs"
            limits.check_size(param, prompt_length * per_token, limits.PROMPT_LOGPROBS)
            limits.check_size(param, total_tokens * per_token, limits.BATCH_PROMPT_LOGPROBS)

    def _max_tokens(self, prompt_length: int, tokenizer: PromptTokenizer) -> int:
        params = self._params
        if params.HasField("max_tokens"):
            max_tokens = max(1, params.max_tokens)  # The engine always samples one token.
            if self._request.max_tokens_is_ceiling or self._request.drop_old_turns:
                max_tokens = min(max_tokens, self._max_model_len - prompt_length)
        else:
            default = self._model.sampling_defaults.get("max_new_tokens", self._max_model_len)
            max_tokens = min(int(default), self._max_model_len - prompt_length)
        tokenizer.check_room_for_reply(prompt_length, max_tokens)
        limits.check_range("min_tokens", params.min_tokens, 0, max_tokens)
        if self._request.few_messages:
            return min(max_tokens, self._unstreamed_token_limit())
        return max_tokens

    def _unstreamed_token_limit(self) -> int:
        """Returns each choice's share of a reply that is held in memory until all choices end."""
        params = self._params
        choices = self._choice_count
        share = limits.UNSTREAMED_TOKENS // choices
        bound = f"{limits.UNSTREAMED_TOKENS} tokens"
        if params.HasField("logprobs"):
            logprobs_per_step = choices * (1 + params.logprobs)
            share = min(share, limits.UNSTREAMED_LOGPROBS // logprobs_per_step)
            bound = f"{limits.UNSTREAMED_LOGPROBS} logprobs, top logprobs included,"

        # A default max_tokens is cut to the share, but what the client insists on has to fit.
        param = "max_tokens" if params.HasField("max_tokens") else "min_tokens"
        if self._request.max_tokens_is_ceiling:
            param = "min_tokens"
        if max(1, getattr(params, param)) > share:
            raise RequestError(
                f"A reply that is not streamed may have at most {bound} over all choices. "
                f"That leaves {share} tokens for each of these {choices}. "
                f"Stream the reply, or lower {param}.",
                param,
            )
        return share

    def _echo(self, source: PromptSource, token_ids: list[int]) -> str:
        if not self._request.echo:
            return ""
        if isinstance(source, str) and not self._request.HasField("truncate_prompt_tokens"):
            return source
        return self._model.vocabulary.decode_long(token_ids)


def _prompt_sources(
    request: inference_pb2.GenerateRequest, conversation: Conversation | None
) -> Iterator[PromptSource]:
    if conversation:
        yield conversation.text
        return
    prompts: Sequence[inference_pb2.Prompt | inference_pb2.GenerateRequest]
    if request.WhichOneof("input") in ("text", "token_ids"):
        prompts = [request]
    else:
        prompts = request.prompts.prompts
    if not prompts:
        raise RequestError("The request has no prompt. Set text, chat or token_ids.", "prompt")
    for prompt in prompts:
        yield prompt.token_ids.ids if prompt.HasField("token_ids") else prompt.text


def _output_options(
    request: inference_pb2.GenerateRequest, structure: ReplyStructure
) -> OutputOptions:
    params = request.sampling
    begins_new_message = request.HasField("chat") and not request.chat.continue_final_message
    keeps_special_tokens = params.HasField("skip_special_tokens") and not params.skip_special_tokens
    return OutputOptions(
        stop_strings=tuple(params.stop),
        stop_token_ids=frozenset(params.stop_token_ids),
        min_tokens=params.min_tokens,
        include_stop_str_in_output=params.include_stop_str_in_output,
        skip_special_tokens=not keeps_special_tokens,
        # A grammar matches the reply's own bytes, so its leading space must not be dropped either.
        continues_prompt=structure.has_grammar or not begins_new_message,
        prompt_only=params.HasField("max_tokens") and params.max_tokens == 0,
        return_logprobs=params.HasField("logprobs"),
        return_prompt_logprobs=params.HasField("prompt_logprobs"),
        return_prompt_token_ids=request.return_prompt_token_ids,
        return_timeline=request.return_timeline,
        return_parts=request.return_parts,
        is_streamed=not request.few_messages,
    )


async def _add_grammar(checked: CheckedRequest, request_bytes: int) -> None:
    """Probes the request's grammar, and writes it into each prompt's message."""
    messages = [prompt.first_choice for prompt in checked.prompts]
    held_bytes = request_bytes + sum(message.ByteSize() for message in messages)
    result = await _GRAMMAR_CHECKS.check(checked.structure.grammars, held_bytes)
    grammar = checked.structure.whole_grammar(result.compiled, checked.model)
    total_size = len(grammar) * checked.choice_count
    limits.check_size(
        "the grammar", total_size, limits.BATCH_GRAMMAR_BYTES, "bytes over all choices"
    )
    for message in messages:
        message.constraint.grammar = grammar
        message.constraint.grammar_tier = result.tier

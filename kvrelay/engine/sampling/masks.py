"""Which tokens a request may sample next, under its grammar, allowed tokens and bad words.

The answer is a function of the request's tokens so far. A grammar's matcher is only a cache, which
any worker rebuilds after a handoff, a preemption or a move.
"""

import logging
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import numpy.typing as npt
from llguidance import LLMatcher, LLTokenizer

from kvrelay.engine.request import Constraint
from kvrelay.engine.sampling import bad_words
from kvrelay.engine.sampling.metadata import SamplingMetadata
from kvrelay.engine.sampling.sampler import Mask

# It has a bit for each token, from the lowest bit of each byte, in whole 32-bit words.
BitMask = npt.NDArray[np.uint8]

_CACHED_GRAMMARS = 128
_STACK_BYTES = 16 << 20  # llguidance recurses, and `ulimit -s` may leave a thread only 2 MiB.
# Every stream waits for a mask. So a request's masks get an allowance of CPU time for each token,
# and the request fails once they have overdrawn that. What they leave unused is not saved up.
_ALLOWANCE_S = 0.01
_ALLOWANCE_VOCABULARY = 100_000  # A larger vocabulary gets more time, in proportion.
_OVERDRAFT_S = 0.25

logger = logging.getLogger(__name__)


@dataclass
class CompiledGrammar:
    # Requests copy this matcher. It is None if the model's tokenizer allows no grammars.
    initial_matcher: LLMatcher | None


@dataclass
class GrammarState:
    """How far one request has come in its grammar."""

    compiled: CompiledGrammar
    matcher: LLMatcher | None = None
    num_consumed_tokens: int = 0
    overdrawn_s: float = 0.0

    @property
    def is_too_slow(self) -> bool:
        return self.overdrawn_s > _OVERDRAFT_S

    def charge(self, spent_s: float, allowance_s: float) -> None:
        self.overdrawn_s = max(0.0, self.overdrawn_s + spent_s - allowance_s)


class Masks:
    """Compiles grammars, and computes the mask of each constrained row."""

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._vocab_size = vocab_size
        self._mask_bytes = 4 * math.ceil(vocab_size / 32)
        self._allowance_s = _ALLOWANCE_S * max(1, vocab_size / _ALLOWANCE_VOCABULARY)
        threading.stack_size(_STACK_BYTES)  # This holds for every thread that starts from now on.

        # Indexing the vocabulary holds the GIL for up to a second. It starts now, because that
        # stalls nobody while the weights load.
        thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._tokenizer = thread.submit(_index_tokens, tokenizer_json, vocab_size, list(eos_ids))
        thread.shutdown(wait=False)

        # A request's state ends with its Constraint, and a grammar is in use while a state has it.
        self._states = WeakKeyDictionary[Constraint, GrammarState]()
        self._in_use = WeakValueDictionary[str, CompiledGrammar]()
        self._compile_cached = lru_cache(_CACHED_GRAMMARS)(self._compile)

    def prepare(self, grammar: str) -> CompiledGrammar:
        """Compiles a grammar on any thread, which may take a second without the GIL.

        This costs nothing while an earlier result for the same grammar is held.
        """
        return self._in_use.get(grammar) or self._compile_cached(grammar)

    def find(self, grammar: str) -> CompiledGrammar | None:
        """Returns what `prepare` would, if that takes no compiling."""
        return self._in_use.get(grammar)

    def catch_up(self, state: GrammarState, reply: Sequence[int], for_s: float) -> bool:
        """Follows a resumed reply for about this long, and returns whether nothing is left to do.

        This runs on any thread, before the state is kept. A reply that breaks the grammar, or is
        too slow to follow, leaves a state that allows no token.
        """
        initial_matcher = state.compiled.initial_matcher
        if initial_matcher is None:
            return True
        if state.matcher is None:
            state.matcher = initial_matcher.deep_copy()
        now_s = time.thread_time()
        deadline_s = now_s + for_s
        while state.num_consumed_tokens < len(reply):
            if state.is_too_slow or state.matcher.is_error():
                break
            if now_s > deadline_s:
                return False
            state.matcher.consume_token(reply[state.num_consumed_tokens])
            state.num_consumed_tokens += 1
            began_s = now_s
            now_s = time.thread_time()
            state.charge(now_s - began_s, self._allowance_s)
        return True

    def keep(self, constraint: Constraint | None, state: GrammarState | None = None) -> None:
        """Holds a prepared grammar, or a state that has caught up, while its request lives."""
        if constraint and constraint.grammar and constraint not in self._states:
            self._states[constraint] = state or GrammarState(self.prepare(constraint.grammar))

    def allowed(self, metadata: SamplingMetadata) -> Mask | None:
        """Returns the tokens that may be sampled at this position. None allows every token."""
        bits = self.allowed_bits(metadata)
        if bits is None:
            return None
        return np.unpackbits(bits, count=self._vocab_size, bitorder="little").view(np.bool_)

    def allowed_bits(self, metadata: SamplingMetadata) -> BitMask | None:
        """Returns the same as `allowed`, packed.

        This runs on the step's thread. `keep` the grammar first, or the step waits for a compile.
        """
        constraint = metadata.sampling.constraint
        if constraint is None:
            return None
        mask = None
        if constraint.grammar:
            mask = self._mask_of(self._grammar_bits(constraint, metadata))
        elif constraint.allowed_bits:
            mask = self._mask_of(constraint.allowed_bits)
        if constraint.bad_words:
            banned = bad_words.banned_tokens(
                constraint.bad_words, metadata.history, metadata.num_output_tokens
            )
            if len(banned):
                mask = np.full(self._mask_bytes, 0xFF, np.uint8) if mask is None else mask
                byte, bit = np.divmod(banned, 8)
                banned_bits = (1 << bit).astype(np.uint8)
                np.bitwise_and.at(mask, byte, ~banned_bits)
        return mask

    def _mask_of(self, bits: bytes) -> BitMask:
        """Cuts or extends bits to the vocabulary's size. The tokens that they lack are barred."""
        mask = np.zeros(self._mask_bytes, np.uint8)
        given = np.frombuffer(bits, np.uint8)[: self._mask_bytes]
        mask[: len(given)] = given
        return mask

    def _grammar_bits(self, constraint: Constraint, metadata: SamplingMetadata) -> bytes:
        """Allows nothing if the grammar has failed or is too slow, which fails the request."""
        self.keep(constraint)
        state = self._states[constraint]
        initial_matcher = state.compiled.initial_matcher
        if initial_matcher is None or state.is_too_slow:
            return b""
        if state.matcher is None or state.num_consumed_tokens > metadata.num_output_tokens:
            state.matcher = initial_matcher.deep_copy()
            state.num_consumed_tokens = 0
        new_tokens = metadata.history[metadata.prompt_length + state.num_consumed_tokens :]

        began_s = time.thread_time()  # Other work on the machine does not advance this clock.
        state.matcher.consume_tokens(list(new_tokens))
        state.num_consumed_tokens = metadata.num_output_tokens
        bits = state.matcher.compute_bitmask()
        spent_s = time.thread_time() - began_s

        state.charge(spent_s, self._allowance_s * max(1, len(new_tokens)))
        return b"" if state.matcher.is_error() else bits

    def _compile(self, grammar: str) -> CompiledGrammar:
        tokenizer = self._tokenizer.result()
        if tokenizer is None:
            return CompiledGrammar(None)
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # The first mask costs the most, and the copies share that work.
        return self._in_use.setdefault(grammar, CompiledGrammar(matcher))


def _index_tokens(tokenizer_json: str, vocab_size: int, eos_ids: list[int]) -> LLTokenizer | None:
    problem = "there is no EOS token"
    if eos_ids:
        # A tokenizer may have more tokens than its model. None then takes the tokenizer's size.
        for size in (vocab_size, None):
            try:
                return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=eos_ids)
            except ValueError as error:
                problem = str(error)
    logger.warning("Structured output is not available: %s.", problem)
    return None

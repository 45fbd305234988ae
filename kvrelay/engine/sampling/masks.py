"""Which tokens a request may draw next.

The answer is a function of the request's tokens so far. A grammar's matcher is only a cache, which
any worker rebuilds after a handoff, a preemption or a move.
"""

import logging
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

from kvrelay.engine.batch import SamplingMetadata
from kvrelay.engine.request import Constraint
from kvrelay.engine.sampling import bad_words

Mask = npt.NDArray[np.bool_]
_CACHED_GRAMMARS = 128
_STACK_BYTES = 16 << 20  # llguidance recurses, and `ulimit -s` may leave a thread only 2 MiB
# Every stream waits for a mask. So a request's masks get an allowance of CPU time for each token,
# and it fails once they have overdrawn that. What they leave unused is not saved up.
_ALLOWANCE_S = 0.01
_ALLOWANCE_VOCABULARY = 100_000  # a larger one gets more, in proportion
_OVERDRAFT_S = 0.25

logger = logging.getLogger(__name__)


@dataclass
class Compiled:
    start: LLMatcher | None  # None if this model can have no grammars


@dataclass
class _Progress:
    compiled: Compiled
    matcher: LLMatcher | None = None
    consumed: int = 0
    overdrawn_s: float = 0.0


class Masks:
    def __init__(self, tokenizer_json: str, vocab_size: int, eos_ids: Sequence[int]) -> None:
        self._vocab_size = vocab_size
        threading.stack_size(_STACK_BYTES)  # for every thread from here on
        # This holds the GIL for up to a second. Now, while the weights load, it stalls nobody.
        thread = ThreadPoolExecutor(1, thread_name_prefix="grammar")
        self._tokenizer = thread.submit(_index, tokenizer_json, vocab_size, list(eos_ids))
        thread.shutdown(wait=False)
        self._progress = WeakKeyDictionary[Constraint, _Progress]()  # ends with its request
        self._in_use = WeakValueDictionary[str, Compiled]()
        self._recent = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._allowance_s = _ALLOWANCE_S * max(1, vocab_size / _ALLOWANCE_VOCABULARY)

    def prepare(self, grammar: str) -> Compiled:
        """May take a second, without the GIL, on any thread. Is free while its result is held."""
        return self._in_use.get(grammar) or self._recent(grammar)

    def find(self, grammar: str) -> Compiled | None:
        """What `prepare` gives, if that takes no compiling."""
        return self._in_use.get(grammar)

    def keep(self, constraint: Constraint | None) -> None:
        """Holds a prepared grammar for as long as its request lives."""
        if constraint and constraint.grammar and constraint not in self._progress:
            self._progress[constraint] = _Progress(self.prepare(constraint.grammar))

    def allowed(self, request_id: str, draw: SamplingMetadata) -> Mask | None:
        """None allows every token. Called on the step's thread, so `keep` a grammar first."""
        if (constraint := draw.sampling.constraint) is None:
            return None
        banned = None
        if constraint.bad_words:
            generated = draw.position - draw.prompt_length
            banned = bad_words.banned_tokens(constraint.bad_words, draw.history, generated)
        if constraint.grammar:
            mask = np.zeros(self._vocab_size, np.bool_)
            self._follow_grammar(constraint, draw, mask)
        elif constraint.allowed_bits:
            bits = np.frombuffer(constraint.allowed_bits, np.uint8)
            mask = np.unpackbits(bits, count=self._vocab_size).view(np.bool_)
        elif banned is not None and len(banned):
            mask = np.ones(self._vocab_size, np.bool_)
        else:
            return None
        if banned is not None:
            mask[banned] = False
        return mask

    def _follow_grammar(self, constraint: Constraint, draw: SamplingMetadata, mask: Mask) -> None:
        """Allows nothing if the grammar has failed, which fails the request."""
        generated = draw.position - draw.prompt_length
        self.keep(constraint)
        progress = self._progress[constraint]
        if progress.compiled.start is None or progress.overdrawn_s > _OVERDRAFT_S:
            return
        if progress.matcher is None or progress.consumed > generated:
            progress.matcher, progress.consumed = progress.compiled.start.deep_copy(), 0
        matcher, new = progress.matcher, draw.history[draw.prompt_length + progress.consumed :]
        began_s = time.thread_time()  # which other work on the machine does not advance
        matcher.consume_tokens(list(new))
        progress.consumed = generated
        bias = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: len(mask)]
        excess_s = time.thread_time() - began_s - self._allowance_s * max(1, len(new))
        progress.overdrawn_s = max(0.0, progress.overdrawn_s + excess_s)
        if not matcher.is_error():
            mask[: len(bias)] = bias

    def _compile(self, grammar: str) -> Compiled:
        if (tokenizer := self._tokenizer.result()) is None:
            return Compiled(None)
        matcher = LLMatcher(tokenizer, grammar, log_level=0)
        matcher.compute_bitmask()  # the first is the dearest, and its copies share the work
        return self._in_use.setdefault(grammar, Compiled(matcher))


def _index(tokenizer_json: str, vocab_size: int, eos_ids: list[int]) -> LLTokenizer | None:
    problem = None
    for size in (vocab_size, None) if eos_ids else ():  # a tokenizer may outgrow its model
        try:
            return LLTokenizer(tokenizer_json, n_vocab=size, eos_token=eos_ids)
        except ValueError as error:
            problem = error
    logger.warning("Structured output is not available: %s.", problem or "there is no EOS token")
    return None

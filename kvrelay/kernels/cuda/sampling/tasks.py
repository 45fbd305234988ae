"""The table that tells the kernels what to do with each row. It is a step's one upload.

The table has a task for each row of the logits, in order. Each row that reports logprobs has a
second task after those, which summarizes the model's own logits at temperature 1.
"""

# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import numpy as np
import triton
import triton.language as tl

TASK = np.dtype(
    [
        # These describe the row.
        ("logit_row", "<i4"),
        ("slot", "<i4"),
        ("depth", "<i4"),  # how many draft tokens come before the row; -1 in a prompt
        ("next_token", "<i4"),  # the draft or prompt token that follows, or -1
        ("mask_row", "<i4"),  # -1 allows every token.
        ("score_row", "<i4"),  # -1 keeps no scores.
        ("spare_bits", "<i4"),  # how many of the lowest bits are 0 in every float32 score
        # These come from the request.
        ("has_bias", "<i4"),
        ("has_penalties", "<i4"),
        ("repetition_penalty", "<f4"),
        ("presence_penalty", "<f4"),
        ("frequency_penalty", "<f4"),
        ("may_stop_from", "<i4"),  # the first position at which a stop token may stand
        ("scale", "<f4"),  # log2(e) / temperature, or 0 for greedy decoding
        ("min_p_gap", "<f4"),  # how far below the peak min-p cuts; infinite if it does not
        ("top_k", "<i4"),  # 0 sets no limit. A logprob task has its number of top logprobs here.
        ("top_p", "<f4"),
        ("seed_low", "<u4"),
        ("seed_high", "<u4"),
    ]
)


def _word_of(name: str) -> tl.constexpr:
    assert TASK.names
    return tl.constexpr(TASK.names.index(name))


TASK_WORDS = tl.constexpr(TASK.itemsize // 4)
LOGIT_ROW = _word_of("logit_row")
SLOT = _word_of("slot")
DEPTH = _word_of("depth")
NEXT_TOKEN = _word_of("next_token")
MASK_ROW = _word_of("mask_row")
SCORE_ROW = _word_of("score_row")
SPARE_BITS = _word_of("spare_bits")
HAS_BIAS = _word_of("has_bias")
HAS_PENALTIES = _word_of("has_penalties")
REPETITION_PENALTY = _word_of("repetition_penalty")
PRESENCE_PENALTY = _word_of("presence_penalty")
FREQUENCY_PENALTY = _word_of("frequency_penalty")
MAY_STOP_FROM = _word_of("may_stop_from")
SCALE = _word_of("scale")
MIN_P_GAP = _word_of("min_p_gap")
TOP_K = _word_of("top_k")
TOP_P = _word_of("top_p")
SEED_LOW = _word_of("seed_low")
SEED_HIGH = _word_of("seed_high")


@triton.jit
def load_float(words):
    """Loads float32 values from a tensor of int32."""
    return tl.load(words).to(tl.float32, bitcast=True)

"""How much GPU memory the sampler takes. The planner reads this without torch."""

GROUP_TOKENS = 64
SUMMARY_FIELDS = 5  # summarize.py lists them.
_WORD_BYTES = 4


def num_groups(vocab_size: int) -> int:
    """Returns how many groups a row's summaries have room for, which is a power of two."""
    return 1 << ((vocab_size - 1) // GROUP_TOKENS).bit_length()


def mask_bytes(vocab_size: int) -> int:
    """Returns the size of one row's mask, which is a whole number of 32-bit words."""
    return (vocab_size + 31) // 32 * _WORD_BYTES


def sampler_bytes(vocab_size: int, *, slots: int, rows: int) -> int:
    """Returns the slots' state plus the scratch of the costliest step with this many logit rows.

    It leaves out the rows' parameters and results, which take under 9 KiB a row.
    """
    slot_bytes = 2 * vocab_size * _WORD_BYTES  # token counts and biases
    score_bytes = vocab_size * _WORD_BYTES
    summary_bytes = SUMMARY_FIELDS * num_groups(vocab_size) * _WORD_BYTES
    # A row is summarized once for its token, and once more for its logprobs.
    row_bytes = score_bytes + 2 * summary_bytes + mask_bytes(vocab_size)
    # One more row of scores stands in for them in a step that needs none.
    return slots * slot_bytes + rows * row_bytes + score_bytes

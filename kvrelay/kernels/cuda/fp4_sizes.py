"""The sizes of NVFP4's and MXFP4's scales on the device. The planner reads this without torch."""

import math

from kvrelay.graph.weights import Encoding

SCALES_PER_WORD = 4
_LARGEST_GROUP = 32  # With this, the scales of a block of 128 inputs still fill a word.
_OUTPUT_SCALE_BYTES = 4


def stored_group(encoding: Encoding, inputs: int) -> int:
    """Returns how many inputs share a stored scale: 8, 16 or 32.

    That is the format's own group, unless a rank's share of the inputs cuts through the groups.
    """
    if encoding.group >= inputs:
        return _LARGEST_GROUP
    return math.gcd(encoding.group, _LARGEST_GROUP)


def fp4_row_bytes(encoding: Encoding, inputs: int, code_bytes: int) -> int:
    """Returns the size of a row whose padded codes take `code_bytes`, with its scales."""
    padded_inputs = 2 * code_bytes
    return code_bytes + padded_inputs // stored_group(encoding, inputs) + _OUTPUT_SCALE_BYTES

"""The part of `make gpu-check` that starts a cluster, with the interpreter in place of a GPU."""

import pytest

from gpucheck.parts import PARTS

pytestmark = pytest.mark.triton


def test_two_triton_workers_hand_off_kv_and_give_transformers_tokens():
    PARTS["handoff"].run(gpu=None)  # Only the workers interpret, so it can run in this process.

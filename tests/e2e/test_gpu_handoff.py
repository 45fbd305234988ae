"""The part of `make gpu-check` that starts a cluster, with the interpreter in place of a GPU."""

import pytest

from support.interpreter import assert_part_passes

pytestmark = pytest.mark.triton


def test_two_triton_workers_hand_off_kv_and_give_transformers_tokens():
    assert_part_passes("handoff")

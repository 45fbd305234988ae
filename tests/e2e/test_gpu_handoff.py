"""The part of `make gpu-check` that starts a cluster, with the interpreter in place of a GPU."""

import pytest

from gpucheck.handoff import check_handoff

pytestmark = pytest.mark.triton


def test_two_triton_workers_hand_off_kv_and_give_transformers_tokens():
    # Only the workers interpret, so it can run in this process.
    assert "through host memory" in check_handoff(None, small=True, force_staging=False)

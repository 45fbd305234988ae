"""Which of UCX's transports a fence can cut off."""

import os

import pytest

from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.endpoint import why_fence_is_unsound


@pytest.mark.parametrize(
    ("device", "environment", "loopback", "sound"),
    [
        ("null", {}, False, True),
        ("infiniband", {}, False, False),
        ("infiniband", {}, True, True),
        ("infiniband", {"UCX_NET_DEVICES": "mlx5_0:1"}, True, True),
        ("infiniband", {"UCX_NET_DEVICES": "mlx5_0:1", "UCX_TLS": "rc"}, True, False),
        ("infiniband", {"UCX_TLS": "tcp,cuda_copy"}, False, True),
        ("infiniband", {"UCX_TLS": "tcp,a_new_one"}, False, False),
        ("infiniband", {"UCX_TLS": "^ib"}, False, True),
        ("infiniband", {"UCX_TLS": "^rc"}, False, False),
        ("infiniband", {"UCX_TLS": "tcp,cma"}, False, True),
        ("infiniband", {"UCX_TLS": "^tcp"}, False, False),
        ("knem", {"UCX_TLS": "sm"}, True, False),
        ("knem", {"UCX_TLS": "mm"}, True, True),
        ("xpmem", {"UCX_TLS": "mm"}, True, False),
        ("xpmem", {"UCX_TLS": "tcp,\\xpmem"}, True, False),
        ("xpmem", {"UCX_TLS": "^mm"}, False, True),
        ("xpmem", {"UCX_TLS": "^knem"}, False, False),
        ("xpmem", {}, False, False),
        ("xpmem", {}, True, True),
        ("kgni0", {"UCX_TLS": "^ib"}, False, False),
    ],
)
def test_no_fence_is_trusted_where_ucx_may_pin_pages(
    tmp_path, device, environment, loopback, sound
):
    (tmp_path / device).touch()
    assert (why_fence_is_unsound(environment, tmp_path, loopback=loopback) == "") == sound


@pytest.mark.parametrize(
    ("transports", "loopback", "on_gpu", "hooks_are_off"),
    [
        ("", True, False, True),
        ("tcp", False, False, True),
        ("", True, True, False),
        ("", False, False, False),
        ("rc_verbs,tcp", True, False, False),
        ("^tcp", True, False, False),
    ],
)
def test_ucx_keeps_its_memory_hooks_if_it_may_pin(transports, loopback, on_gpu, hooks_are_off):
    os.environ["UCX_TLS"] = transports
    os.environ.pop("UCX_MEM_EVENTS", None)
    ucx.configure(loopback=loopback, on_gpu=on_gpu)
    assert (os.environ.get("UCX_MEM_EVENTS") == "n") == hooks_are_off

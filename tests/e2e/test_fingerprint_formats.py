"""What a started worker's fingerprint says of its number formats."""

import grpc
import pytest

from kvrelay.kernels.choice import INTERPRETER
from kvrelay.proto.v1 import worker_pb2, worker_pb2_grpc
from support.forks import forked, forked_with_torch
from support.kv_scales import with_kv_scales
from support.processes import KVRELAY, Process
from support.tiny import edit_json


def fingerprint_of(folder, *flags, launch=forked):
    command = [*KVRELAY, "decode", folder, "--colocated", "--kv-cache-tokens", 64, *flags]
    with (
        Process(command, launch=launch) as worker,
        grpc.insecure_channel(worker.address) as channel,
    ):
        return dict(worker_pb2_grpc.WorkerStub(channel).Describe(worker_pb2.Empty()).fingerprint)


def test_workers_with_other_kv_scales_have_another_fingerprint(tiny, tmp_path):
    def fingerprint_with(v_scale):
        folder = with_kv_scales(tiny("llama"), tmp_path / str(v_scale), {"v_scale": v_scale})
        return fingerprint_of(folder, "--kv-cache-dtype", "fp8")

    one = fingerprint_with(2.0)
    other = fingerprint_with(3.0)
    assert {key for key in one if one[key] != other[key]} == {"kv_scales"}


@pytest.mark.triton
def test_a_worker_that_has_float16_follows_a_float16_checkpoint(llama_copy):
    edit_json(llama_copy / "config.json", dtype="float16")
    fingerprint = fingerprint_of(llama_copy, "--kernels", INTERPRETER, launch=forked_with_torch)
    assert fingerprint["dtype"] == fingerprint["kv_cache_dtype"] == "float16"

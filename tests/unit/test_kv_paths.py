"""Which path a link between two workers takes, on hosts that are described by made-up files."""

from dataclasses import replace

import pytest

from kvrelay.kvtransfer.nixl import gpu_access
from kvrelay.kvtransfer.paths import GpuAccess, KvPath, NoPathError, choose_path
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.worker import handoff_wire

RDMA_HOST = {
    "dev/infiniband/uverbs0": "",
    "sys/class/infiniband/mlx5_0/ports/1/state": "4: ACTIVE\n",
    "sys/class/infiniband/mlx5_1/ports/1/state": "1: DOWN\n",
    "sys/module/nvidia_peermem/version": "570\n",
}
PLAIN = GpuAccess("", "there is no active RDMA port", "", process_table="host", gpus=("GPU-a",))


def access_on(root, files, environment, *, has_dma_buf=False):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    why_no_rdma = gpu_access.why_no_rdma(environment, root, loopback=False, has_dma_buf=has_dma_buf)
    return replace(PLAIN, why_no_rdma=why_no_rdma, why_no_ipc=gpu_access.why_no_ipc(environment))


def without(prefix):
    return {name: text for name, text in RDMA_HOST.items() if not name.startswith(prefix)}


def choose(sender, receiver, *, peer_access=True):
    """The sender's access goes over the wire, as it does between workers."""
    hello = worker_pb2.Hello(gpu_access=handoff_wire.encode_gpu_access(sender))
    return choose_path(handoff_wire.decode_gpu_access(hello), receiver, lambda *_: peer_access)


@pytest.mark.parametrize(
    ("files", "environment", "has_dma_buf", "why_staged"),
    [
        (RDMA_HOST, {}, False, ""),
        (RDMA_HOST, {"UCX_TLS": "rc,cuda", "UCX_NET_DEVICES": "mlx5_0:1"}, False, ""),
        (RDMA_HOST, {"UCX_NET_DEVICES": "^eth0"}, False, ""),
        (without("sys/module"), {}, True, ""),
        (without("sys/module"), {}, False, "neither nvidia_peermem nor dma-buf"),
        (without("dev"), {}, True, "no active RDMA port"),
        (without("sys/class/infiniband/mlx5_0"), {}, True, "no active RDMA port"),
        (RDMA_HOST, {"UCX_TLS": "tcp,cuda_copy"}, True, "leaves out RDMA"),
        (RDMA_HOST, {"UCX_NET_DEVICES": "eth0,mlx5_1:1"}, True, "leaves out RDMA"),
        (RDMA_HOST, {"UCX_NET_DEVICES": "^mlx5_0:1"}, True, "leaves out RDMA"),
    ],
)
def test_two_hosts_stage_unless_both_have_gpudirect_rdma(
    tmp_path, files, environment, has_dma_buf, why_staged
):
    tested = access_on(tmp_path, files, environment, has_dma_buf=has_dma_buf)
    other = replace(PLAIN, why_no_rdma="", process_table="another host")
    for choice in (choose(tested, other), choose(other, tested)):
        assert choice.path is (KvPath.STAGED if why_staged else KvPath.DIRECT)
        assert (why_staged or "GPUDirect RDMA") in choice.reason


@pytest.mark.parametrize(
    ("environment", "other_gpu", "peer_access", "why_staged"),
    [
        ({}, "GPU-b", True, ""),
        ({"UCX_TLS": "posix,cma,self,cuda_copy,cuda_ipc"}, "GPU-b", True, ""),
        ({}, "GPU-a", False, ""),
        ({}, "GPU-b", False, "no peer access"),
        ({"UCX_TLS": "tcp,cuda_copy"}, "GPU-b", True, "on the sender, UCX_TLS leaves out cuda_ipc"),
        ({"PYTORCH_CUDA_ALLOC_CONF": "a:1, expandable_segments:True"}, "GPU-b", True, "expandable"),
    ],
)
def test_one_host_stages_unless_it_has_cuda_ipc(
    tmp_path, environment, other_gpu, peer_access, why_staged
):
    sender = access_on(tmp_path, {}, environment)
    choice = choose(sender, replace(PLAIN, gpus=(other_gpu,)), peer_access=peer_access)
    assert choice.path is (KvPath.STAGED if why_staged else KvPath.DIRECT)
    assert (why_staged or "has CUDA IPC") in choice.reason


@pytest.mark.parametrize("hindrance", ["why_unregistrable", "why_no_ipc", "process_table"])
def test_what_hinders_one_rank_stages_the_whole_link(hindrance):
    assert choose(GpuAccess.together([PLAIN, PLAIN]), PLAIN).path is KvPath.DIRECT
    hindered = GpuAccess.together([PLAIN, replace(PLAIN, **{hindrance: "something"})])
    assert choose(hindered, PLAIN).path is KvPath.STAGED


def test_a_worker_on_the_cpu_never_stages():
    assert choose(None, None) == (KvPath.DIRECT, "")
    assert choose(None, PLAIN).path is KvPath.DIRECT
    with pytest.raises(NoPathError, match="on the sender, refused"):
        choose(replace(PLAIN, why_unregistrable="refused"), None)

"""Finds out whether UCX has a fast way to this host's GPU memory: CUDA IPC or GPUDirect RDMA.

UCX has no call that says so. Where it has neither, it still takes the memory, and is only slow. So
these functions look at what UCX itself looks at.
"""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path

from kvrelay.kernels.memory import Pool
from kvrelay.kvtransfer.nixl import ucx
from kvrelay.kvtransfer.nixl.agent import Agent, Region

# Any one of these shows a kernel module that lets a network adapter reach GPU memory.
_PEER_MEMORY_FILES = (
    "sys/kernel/mm/memory_peers/nv_mem/version",
    "sys/module/nvidia_peermem/version",
    "sys/module/nv_peer_mem/version",
    "sys/module/efa_nv_peermem/version",
)
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# With these, torch does not get its memory from cudaMalloc, so the memory has no IPC handle.
_ALLOCATORS_WITHOUT_IPC = ("expandable_segments:True", "backend:cudaMallocAsync")

# These are constants of the CUDA driver's API and of NVML.
_SUCCESS = 0
_DMA_BUF_SUPPORTED = 124
_P2P_WRITE = 1
_P2P_STATUS_OK = 0


def why_unregistrable(name: str, pools: Sequence[Pool], *, loopback: bool) -> str:
    """Returns why UCX refuses to register these pools, or "" if it takes them.

    The only way to know is to try, because the answer depends on UCX's build and its settings.
    """
    agent = Agent(f"{name}-probe", [], loopback=loopback)
    regions = [Region.of(pool) for pool in pools]
    try:
        agent.register(regions)
    except Exception as error:  # NIXL's errors share no base class.
        return f"UCX cannot register GPU memory ({type(error).__name__}: {error})"
    agent.deregister(regions)
    return ""


def why_no_ipc(environment: Mapping[str, str]) -> str:
    """Returns what keeps this process from CUDA IPC with any other, or "" if nothing does."""
    if "cuda_ipc" not in ucx.allowed_transports(environment):
        return "UCX_TLS leaves out cuda_ipc"
    for variable in _ALLOCATOR_VARIABLES:
        for setting in environment.get(variable, "").replace(" ", "").split(","):
            if setting in _ALLOCATORS_WITHOUT_IPC:
                return f"{variable} has {setting}"
    return ""


def why_no_rdma(
    environment: Mapping[str, str], root: Path, *, loopback: bool, has_dma_buf: bool
) -> str:
    """Returns why UCX cannot use RDMA on GPU memory, or "" if it can. `root` is normally /."""
    ports = _active_rdma_ports(root)
    if not ports:
        return "there is no active RDMA port"
    allows_transport = "infiniband" in ucx.pinning_devices(environment, loopback=loopback)
    allows_port = any(ucx.allows_network_device(environment, port) for port in ports)
    if not (allows_transport and allows_port):
        return "UCX_TLS or UCX_NET_DEVICES leaves out RDMA"
    has_peer_memory = any((root / name).exists() for name in _PEER_MEMORY_FILES)
    if not (has_peer_memory or has_dma_buf):
        return "the GPU's driver has neither nvidia_peermem nor dma-buf"
    return ""


def _active_rdma_ports(root: Path) -> list[str]:
    """Returns ports as UCX names them. A container may list its host's, and have no device file."""
    if not (root / "dev/infiniband").exists():
        return []
    ports = []
    for adapter in root.glob("sys/class/infiniband/*"):
        for state in adapter.glob("ports/*/state"):
            if "ACTIVE" in state.read_text():
                ports.append(f"{adapter.name}:{state.parent.name}")
    return ports


def has_dma_buf(gpu: int) -> bool:
    """Returns whether the driver can export this GPU's memory to a network adapter as a dma-buf."""
    driver = ctypes.CDLL("libcuda.so.1")
    device = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), gpu)
    is_supported = ctypes.c_int()  # It stays 0 if the driver does not know the attribute.
    driver.cuDeviceGetAttribute(ctypes.byref(is_supported), _DMA_BUF_SUPPORTED, device)
    return bool(is_supported.value)


def has_peer_access(source_uuid: str, target_uuid: str) -> bool:
    """Returns whether one GPU can write to another, as most consumer GPUs cannot.

    It asks NVML, which also sees the GPUs that CUDA_VISIBLE_DEVICES hides. CUDA IPC reaches those.
    """
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    if nvml.nvmlInit_v2() != _SUCCESS:
        return False
    source = ctypes.c_void_p()
    target = ctypes.c_void_p()
    status = ctypes.c_int()
    is_answered = (
        nvml.nvmlDeviceGetHandleByUUID(source_uuid.encode(), ctypes.byref(source)) == _SUCCESS
        and nvml.nvmlDeviceGetHandleByUUID(target_uuid.encode(), ctypes.byref(target)) == _SUCCESS
        and nvml.nvmlDeviceGetP2PStatus(source, target, _P2P_WRITE, ctypes.byref(status))
        == _SUCCESS
    )
    return is_answered and status.value == _P2P_STATUS_OK

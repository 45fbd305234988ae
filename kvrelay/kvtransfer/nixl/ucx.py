"""UCX's settings: the defaults that workers give it, and what its variables mean on this host."""

import ctypes
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kvrelay.errors import StartError

# None of these opens a port. sysv is left out because the owner's group may write to its segments.
_ONE_HOST = "posix,cma,self"
_ONE_HOST_WITH_GPUS = f"{_ONE_HOST},cuda_copy,cuda_ipc"

_SHARED_QUEUES = {"posix", "sysv"}
_CUDA = {"cuda_copy", "cuda_ipc", "gdr_copy"}
_INFINIBAND = {"rc_verbs", "ud_verbs", "rc_mlx5", "ud_mlx5", "dc_mlx5", "gga_mlx5", "rc_gda", "srd"}
_UGNI = {"ugni_smsg", "ugni_udt", "ugni_rdma"}
_ALIASES = {
    "mm": {*_SHARED_QUEUES, "xpmem"},
    "sm": {*_SHARED_QUEUES, "xpmem", "knem", "cma"},
    "shm": {*_SHARED_QUEUES, "xpmem", "knem", "cma"},
    "ib": _INFINIBAND,
    "ugni": _UGNI,
    "cuda": _CUDA,
}
_ALL = {"tcp", "self"}.union(*_ALIASES.values())
# These write to host memory by its virtual address, or not at all.
_BY_ADDRESS = {"tcp", "self", "cma", *_SHARED_QUEUES, *_CUDA}
_HOST_PINNERS = {"knem", "xpmem"}  # each has a device of its own name

_SHARED_MEMORY = Path("/dev/shm")
_LEAST_SHARED_BYTES = 16 << 20  # with less, UCX drops its posix transport
_YAMA_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")


def configure(*, loopback: bool, on_gpu: bool = False) -> None:
    """Sets the variables that the operator has not. The first call in a process decides."""
    _check_network_devices()
    os.environ.update(_defaults(os.environ, loopback=loopback, on_gpu=on_gpu))


def _defaults(given: Mapping[str, str], *, loopback: bool, on_gpu: bool = False) -> dict[str, str]:
    defaults = {"NIXL_LOG_LEVEL": "WARN"}
    if loopback:
        defaults["UCX_TLS"] = _ONE_HOST_WITH_GPUS if on_gpu else _ONE_HOST
        defaults["UCX_NET_DEVICES"] = "lo"
    # NIXL uses a shared queue only if both ends have this. But it must not let a worker start
    # whose chosen network is unusable, since no other host would reach that worker.
    chose_network = not loopback and ("UCX_TLS" in given or "UCX_NET_DEVICES" in given)
    if _transports(given) & _SHARED_QUEUES and not chose_network:
        defaults["UCX_MM_ERROR_HANDLING"] = "y"
    return {name: value for name, value in defaults.items() if not given.get(name)}


def _transports(environment: Mapping[str, str]) -> set[str]:
    """What UCX_TLS expands to. A name that is not known here stands for itself."""
    setting = environment.get("UCX_TLS") or "all"
    named: set[str] = set()
    for name in setting.removeprefix("^").split(","):
        named |= _ALL if name == "all" else _ALIASES.get(name, {name.removeprefix("\\")})
    return _ALL - named if setting.startswith("^") else named


def pinning_devices(given: Mapping[str, str], *, loopback: bool) -> list[str]:
    """The devices through which UCX may hold on to pages themselves, if this host has them."""
    environment = {**given, **_defaults(given, loopback=loopback)}
    pinners = _transports(environment) - _BY_ADDRESS
    devices = sorted(pinners & _HOST_PINNERS)
    if environment.get("UCX_NET_DEVICES") != "lo":
        if pinners - _HOST_PINNERS - _UGNI:
            devices.append("infiniband")
        if pinners - _HOST_PINNERS - _INFINIBAND:
            devices.append("kgni0")
    return devices


def why_pages_use_a_queue() -> str:
    """Why a writer on this host would send its pages through the receiver's shared queue.

    Empty if it would write them directly, or use TCP.
    """
    transports = _transports(os.environ)
    has_error_handling = os.environ.get("UCX_MM_ERROR_HANDLING", "n") not in ("n", "no", "off", "0")
    if not (transports & _SHARED_QUEUES and has_error_handling):
        return ""
    if "cma" not in transports:
        return "UCX_TLS leaves out cma"
    with suppress(OSError):
        if (scope := int(_YAMA_SCOPE.read_text())) > 1:  # at 1, UCX allows its peers by itself
            return f"kernel.yama.ptrace_scope is {scope}"
    nothing = ctypes.c_ulong(0)
    write = ctypes.CDLL(None).process_vm_writev
    if write(os.getpid(), None, nothing, None, nothing, nothing) < 0:
        return "process_vm_writev is forbidden here"
    return ""


def advice_for_failed_start() -> str:
    """The likeliest cause, and its fix."""
    if "posix" in _transports(os.environ) and not _has_shared_memory():
        return (
            f"UCX needs {_LEAST_SHARED_BYTES >> 20} MiB that it can write in {_SHARED_MEMORY}. "
            "Make room there (in Docker, with --shm-size), or set UCX_TLS=sysv,cma,self."
        )
    home = os.environ.get("HOME", "")
    if os.path.lexists(home) and not os.access(home, os.R_OK | os.X_OK):
        return f"HOME is {home}, which this user cannot read. Set HOME to a folder that it can."
    ours = {**_defaults({}, loopback=True), "UCX_TLS": _one_host_setting()}
    settings = [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(("UCX_", "NIXL_")) and ours.get(name) != value
    ]
    if not settings:
        return "`kvrelay doctor` shows more."
    return (
        f"Correct or unset {' '.join(settings)}. UCX needs a transport for messages: tcp, "
        "RDMA or, on one host, posix with UCX_MM_ERROR_HANDLING=y."
    )


def advice_for_unreachable_peer() -> str:
    if _one_host_setting():
        return (
            "A worker on loopback reaches only those of the same user that share its process and "
            "IPC namespaces. For others, set UCX_TLS=tcp on both."
        )
    return "The two workers' UCX_TLS and UCX_NET_DEVICES must leave them a transport in common."


def _one_host_setting() -> str:
    """UCX_TLS, if it is the default for a worker on loopback."""
    setting = os.environ.get("UCX_TLS", "")
    return setting if setting in (_ONE_HOST, _ONE_HOST_WITH_GPUS) else ""


def _has_shared_memory() -> bool:
    if not os.access(_SHARED_MEMORY, os.W_OK):
        return False
    return shutil.disk_usage(_SHARED_MEMORY).free >= _LEAST_SHARED_BYTES


def _check_network_devices() -> None:
    """UCX only warns of a list that names no device, and goes on without a network."""
    setting = os.environ.get("UCX_NET_DEVICES", "")
    is_plain_list = re.fullmatch(r"[\w.:,-]+", setting) and setting not in ("all", "lo")
    if not is_plain_list:
        return
    interfaces = [path.name for path in Path("/sys/class/net").glob("*")]
    ports = Path("/sys/class/infiniband").glob("*/ports/*")
    present = sorted([*interfaces, *(f"{port.parts[-3]}:{port.name}" for port in ports)])
    named = {name.partition(":")[0] for name in setting.split(",")}
    if present and named.isdisjoint(name.partition(":")[0] for name in present):
        raise StartError(
            f"UCX_NET_DEVICES={setting} names no device of this host. "
            f"Unset it, or choose among {', '.join(present)}."
        )

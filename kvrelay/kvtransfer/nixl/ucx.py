"""The defaults that workers give UCX, and what its environment variables mean on this host.

UCX is the library that carries NIXL's bytes. It chooses among the transports that UCX_TLS lists.
Those that matter most here are `cma` (cross-memory attach: one process writes directly into
another), `posix` (a queue in shared memory) and `tcp`.
"""

import ctypes
import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from kvrelay.errors import StartError

# These are UCX_TLS for a worker on loopback. None of the transports opens a port. sysv is left out
# because the owner's group may write to its segments.
_LOOPBACK_TLS = "posix,cma,self"
_LOOPBACK_TLS_WITH_GPUS = f"{_LOOPBACK_TLS},cuda_copy,cuda_ipc"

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
_ALL_TRANSPORTS = {"tcp", "self"}.union(*_ALIASES.values())
_UNPINNED_HOST_TRANSPORTS = {"tcp", "self", "cma", *_SHARED_QUEUES}
# A fence stops these, because they write to host memory by its virtual address, or not at all.
_FENCEABLE = {*_UNPINNED_HOST_TRANSPORTS, *_CUDA}
# These kernel modules pin pages for copies within a host. Each has a device file of its own name.
_PINNING_MODULES = {"knem", "xpmem"}

_FALSE_VALUES = ("n", "no", "off", "0")
_SHARED_MEMORY = Path("/dev/shm")
_MIN_SHARED_MEMORY_BYTES = 16 << 20  # With less, UCX drops its posix transport.
_PTRACE_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_MAX_PTRACE_SCOPE = 1  # Up to this level, UCX can give its peers the right to write to it.


def configure(*, loopback: bool, on_gpu: bool = False) -> None:
    """Sets the variables that the operator has left unset. A process's first call decides."""
    _check_network_devices()
    os.environ.update(_defaults(os.environ, loopback=loopback, on_gpu=on_gpu))


def _defaults(given: Mapping[str, str], *, loopback: bool, on_gpu: bool = False) -> dict[str, str]:
    """Returns the variables to add to the given environment."""
    defaults = {"NIXL_LOG_LEVEL": "WARN"}
    if loopback:
        defaults["UCX_TLS"] = _LOOPBACK_TLS_WITH_GPUS if on_gpu else _LOOPBACK_TLS
        defaults["UCX_NET_DEVICES"] = "lo"
    # NIXL uses a shared queue only if both ends have error handling on. It stays off where the
    # operator chose a network: with the queue to fall back on, a worker would start even if that
    # network were unusable, and no other host could reach it.
    chose_network = not loopback and ("UCX_TLS" in given or "UCX_NET_DEVICES" in given)
    allows_shared_queue = bool(allowed_transports(given) & _SHARED_QUEUES)
    if allows_shared_queue and not chose_network:
        defaults["UCX_MM_ERROR_HANDLING"] = "y"
    # UCX hooks into malloc and mmap for the sake of transports that pin memory. Setting the hooks
    # up takes 0.4 s of every worker's start, so they stay off if there is no such transport.
    chosen = {"UCX_TLS": given.get("UCX_TLS") or defaults.get("UCX_TLS", "")}
    if allowed_transports(chosen) <= _UNPINNED_HOST_TRANSPORTS:
        defaults["UCX_MEM_EVENTS"] = "n"
    return {name: value for name, value in defaults.items() if not given.get(name)}


def allowed_transports(environment: Mapping[str, str]) -> set[str]:
    """Returns the transports that UCX_TLS allows. A name that is unknown here stands for itself."""
    setting = environment.get("UCX_TLS") or "all"
    named: set[str] = set()
    for name in setting.removeprefix("^").split(","):
        if name == "all":
            named |= _ALL_TRANSPORTS
        elif name in _ALIASES:
            named |= _ALIASES[name]
        else:
            named.add(name.removeprefix("\\"))  # A backslash tells UCX that the name is no alias.
    is_exclusion = setting.startswith("^")
    return _ALL_TRANSPORTS - named if is_exclusion else named


def allows_network_device(environment: Mapping[str, str], device: str) -> bool:
    """Returns whether UCX_NET_DEVICES allows a device, which is named like mlx5_0:1."""
    setting = environment.get("UCX_NET_DEVICES") or "all"
    names = set(setting.removeprefix("^").split(","))
    is_named = not names.isdisjoint({"all", device, _without_port(device)})
    is_exclusion = setting.startswith("^")
    return is_named != is_exclusion


def pinning_devices(given: Mapping[str, str], *, loopback: bool) -> list[str]:
    """Returns the device files through which UCX could pin pages, if this host has them.

    A write to a pinned page goes to the physical memory, so a fence does not stop it.
    """
    environment = {**given, **_defaults(given, loopback=loopback)}
    pinning = allowed_transports(environment) - _FENCEABLE
    devices = sorted(pinning & _PINNING_MODULES)
    if environment.get("UCX_NET_DEVICES") != "lo":
        # Subtracting the other family makes an unknown transport count for both.
        rdma = pinning - _PINNING_MODULES
        if rdma - _UGNI:
            devices.append("infiniband")
        if rdma - _INFINIBAND:
            devices.append("kgni0")
    return devices


def why_pages_use_a_queue() -> str:
    """Returns why a writer on this host would send its pages through the receiver's shared queue.

    Returns "" if it would write them directly, or use TCP.
    """
    transports = allowed_transports(os.environ)
    has_error_handling = os.environ.get("UCX_MM_ERROR_HANDLING", "n") not in _FALSE_VALUES
    has_shared_queue = has_error_handling and bool(transports & _SHARED_QUEUES)
    if not has_shared_queue:
        return ""
    if "cma" not in transports:
        return "UCX_TLS leaves out cma"
    with suppress(OSError):
        ptrace_scope = int(_PTRACE_SCOPE.read_text())
        if ptrace_scope > _MAX_PTRACE_SCOPE:
            return f"kernel.yama.ptrace_scope is {ptrace_scope}"
    if not _may_call_process_vm_writev():
        return "process_vm_writev is forbidden here"
    return ""


def _may_call_process_vm_writev() -> bool:
    """Makes an empty write with cma's system call, which a container's policy may forbid."""
    zero = ctypes.c_ulong(0)
    written: int = ctypes.CDLL(None).process_vm_writev(os.getpid(), None, zero, None, zero, zero)
    return written >= 0


def advice_for_failed_start() -> str:
    """Returns the likeliest reason why an agent could not be created, and its fix."""
    if "posix" in allowed_transports(os.environ) and not _has_shared_memory():
        return (
            f"UCX needs {_MIN_SHARED_MEMORY_BYTES >> 20} MiB that it can write in "
            f"{_SHARED_MEMORY}. "
            "Make room there (in Docker, with --shm-size), or set UCX_TLS=sysv,cma,self."
        )
    home = os.environ.get("HOME", "")
    if os.path.lexists(home) and not os.access(home, os.R_OK | os.X_OK):
        return f"HOME is {home}, which this user cannot read. Set HOME to a folder that it can."
    if settings := _operator_settings():
        return (
            f"Correct or unset {' '.join(settings)}. UCX needs a transport for messages: tcp, "
            "RDMA or, on one host, posix with UCX_MM_ERROR_HANDLING=y."
        )
    return "`kvrelay doctor` shows more."


def advice_for_unreachable_peer() -> str:
    if _default_loopback_tls():
        return (
            "A worker on loopback reaches only those of the same user that share its process and "
            "IPC namespaces. For others, set UCX_TLS=tcp on both."
        )
    return "The two workers' UCX_TLS and UCX_NET_DEVICES must leave them a transport in common."


def _operator_settings() -> list[str]:
    """Returns UCX's and NIXL's variables that differ from our defaults, each as NAME=value."""
    defaults = _defaults({}, loopback=True)
    defaults["UCX_TLS"] = _default_loopback_tls()
    return [
        f"{name}={value}"
        for name, value in sorted(os.environ.items())
        if name.startswith(("UCX_", "NIXL_")) and defaults.get(name) != value
    ]


def _default_loopback_tls() -> str:
    """Returns UCX_TLS if it is a default for a worker on loopback, and otherwise an empty text."""
    setting = os.environ.get("UCX_TLS", "")
    return setting if setting in (_LOOPBACK_TLS, _LOOPBACK_TLS_WITH_GPUS) else ""


def _has_shared_memory() -> bool:
    if not os.access(_SHARED_MEMORY, os.W_OK):
        return False
    return shutil.disk_usage(_SHARED_MEMORY).free >= _MIN_SHARED_MEMORY_BYTES


def _check_network_devices() -> None:
    """Refuses a list of devices of which none exists. UCX would only warn, and use no network."""
    setting = os.environ.get("UCX_NET_DEVICES", "")
    is_plain_list = re.fullmatch(r"[\w.:,-]+", setting) and setting not in ("all", "lo")
    if not is_plain_list:
        return
    present = _network_devices()
    named_devices = {_without_port(name) for name in setting.split(",")}
    present_devices = {_without_port(name) for name in present}
    if present and named_devices.isdisjoint(present_devices):
        raise StartError(
            f"UCX_NET_DEVICES={setting} names no device of this host. "
            f"Unset it, or choose among {', '.join(present)}."
        )


def _network_devices() -> list[str]:
    """Returns this host's interfaces and InfiniBand ports as UCX names them: eth0, mlx5_0:1."""
    names = [interface.name for interface in Path("/sys/class/net").glob("*")]
    for adapter in Path("/sys/class/infiniband").glob("*"):
        names += [f"{adapter.name}:{port.name}" for port in adapter.glob("ports/*")]
    return sorted(names)


def _without_port(device: str) -> str:
    return device.partition(":")[0]

"""Tells whether another worker's process has exited, where that can be known."""

from pathlib import Path

import psutil


def process_table() -> str:
    """Equal in two processes if a pid means the same to both. Empty if the kernel will not say."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {Path('/proc/self/ns/pid').readlink()}"
    except OSError:
        return ""


def find_process(pid: int, table: str) -> psutil.Process | None:
    try:
        return psutil.Process(pid) if table and table == process_table() else None
    except psutil.Error:
        return None


def has_exited(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True

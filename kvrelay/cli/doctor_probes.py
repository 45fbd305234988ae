"""What `kvrelay doctor` has a child process try. Each function imports only its own needs."""

import os
import subprocess
import time
from contextlib import suppress
from typing import Any

from kvrelay.config.api import REDIS_URL_VARIABLE
from kvrelay.errors import StartError


def driver() -> dict[str, Any]:
    import ctypes

    from kvrelay.kernels.cuda.gpus import visible_gpus

    cuda = ctypes.c_int()
    with suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    gpus = [(gpu.name, gpu.arch, gpu.total_bytes) for gpu in visible_gpus()]
    return {"cuda": cuda.value, "gpus": gpus}


def torch() -> dict[str, Any]:
    import torch

    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus:
        torch.ones(1, device="cuda").item()
    return {"version": str(torch.__version__), "cuda": torch.version.cuda, "gpus": gpus}


def cpu_kernels() -> list[str]:
    from kvrelay.kernels.choice import available_kernels, library_path
    from kvrelay.kernels.cpu.abi import open_library

    available = available_kernels()
    if path := library_path(available[0]):
        library = open_library(path)
        library.kvrelay_close(library.kvrelay_open(1, None))
    return available


def redis() -> dict[str, str] | None:
    """The server that was named, or one started as `serve` would. None if there is neither."""
    from kvrelay.launch.held_socket import private_folder
    from kvrelay.launch.host import find_redis_server

    if url := os.environ.get(REDIS_URL_VARIABLE):
        return {"version": _redis_version(url), "server": "the one that was named"}
    if (program := find_redis_server()) is None:
        return None
    with private_folder() as folder:
        path = folder / "redis.sock"
        settings = ["--port", "0", "--unixsocket", str(path), "--dir", str(folder), "--save", ""]
        with subprocess.Popen([program, *settings]) as server:
            try:
                while not path.exists():
                    if server.poll() is not None:
                        raise StartError(f"{program} ended with status {server.returncode}.")
                    time.sleep(0.01)
                return {"version": _redis_version(f"unix://{path}"), "server": program}
            finally:
                server.kill()


def _redis_version(url: str) -> str:
    import asyncio

    from kvrelay.directory import schema

    async def ask() -> str:
        client = await schema.connect(url)
        return str((await client.info("server"))["redis_version"])

    return asyncio.run(ask())

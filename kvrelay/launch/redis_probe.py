"""The finding of `kvrelay doctor` on Redis.

It is not with the others in `preflight`, because it starts a server and uses `directory`.
"""

import asyncio
import os
import subprocess
import time

from kvrelay.errors import StartError
from kvrelay.launch.host import find_redis_server
from kvrelay.preflight.environment.findings import Finding
from kvrelay.preflight.environment.imports import ImportProbes, Library
from kvrelay.preflight.environment.temp_folder import private_folder

REDIS_PROBE = Library("", __name__, "probe_redis", "Using Redis")
_OLDEST_MAJOR_VERSION = 7
_SOCKET_POLL_S = 0.01


def redis_finding(probes: ImportProbes) -> Finding:
    outcome = probes.outcome(REDIS_PROBE)
    if outcome.failure:
        return Finding("Redis", outcome.failure, "failed")
    if outcome.value is None:
        text = "No redis-server or valkey-server was found. `serve` runs without one."
        return Finding("Redis", text, "warning")
    version = outcome.value["version"]
    text = f"{version} answers ({outcome.value['server']})"
    if int(version.partition(".")[0]) < _OLDEST_MAJOR_VERSION:
        text += f", but {_OLDEST_MAJOR_VERSION}.0 or later is needed."
        return Finding("Redis", text, "failed")
    return Finding("Redis", text)


def probe_redis() -> dict[str, str] | None:
    """Tries the server that was named, or else a private one. Returns None if there is neither.

    It runs in a child process, so only that process imports the client and the options.
    """
    from kvrelay.config.api import REDIS_URL_VARIABLE

    if url := os.environ.get(REDIS_URL_VARIABLE):
        return {"version": asyncio.run(_ask_version(url)), "server": "the one that was named"}
    program = find_redis_server()
    if program is None:
        return None
    return {"version": _private_server_version(program), "server": program}


def _private_server_version(program: str) -> str:
    with private_folder() as folder:
        path = folder / "redis.sock"
        settings = ["--port", "0", "--unixsocket", str(path), "--dir", str(folder), "--save", ""]
        with subprocess.Popen([program, *settings]) as server:
            try:
                while not path.exists():
                    if server.poll() is not None:
                        raise StartError(f"{program} ended with status {server.returncode}.")
                    time.sleep(_SOCKET_POLL_S)
                return asyncio.run(_ask_version(f"unix://{path}"))
            finally:
                server.kill()


async def _ask_version(url: str) -> str:
    from kvrelay.directory import schema

    client = await schema.connect(url)
    info = await client.info("server")
    return str(info["redis_version"])

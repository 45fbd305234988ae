"""The Redis server that `serve` starts when it is given none."""

import secrets
from pathlib import Path

from kvrelay.cli.host import find_redis_server
from kvrelay.cli.supervisor import Supervisor
from kvrelay.services.network import bind, join_address


def start_redis(
    supervisor: Supervisor, folder: Path, host: str | None, cores: list[int]
) -> str | None:
    """Returns its URL, or None if there is no server. `host` is where other nodes reach it."""
    if (server := find_redis_server()) is None:
        return None
    socket = folder / "redis.sock"  # in a folder that only this user can enter
    url, settings = f"unix://{socket}", "port 0"
    if host:
        with bind(host, 0, "--redis-url") as probe:
            port, password = probe.getsockname()[1], secrets.token_hex(24)
        url = f"redis://:{password}@{join_address(host, port)}"
        settings = f"bind {host}\nport {port}\nrequirepass {password}"
    (folder / "redis.conf").write_text(settings + "\n")
    arguments = ["--unixsocket", str(socket), "--dir", str(folder), "--save", "", "--hz", "2"]
    supervisor.start("redis", [server, str(folder / "redis.conf"), *arguments], cores)
    supervisor.watch(until=socket.exists, poll_s=0.01)
    return url

"""The Redis server that `serve` starts when it is given none."""

import os
import secrets

from kvrelay.launch.held_socket import HeldSocket, descriptor_path
from kvrelay.launch.host import find_redis_server
from kvrelay.launch.supervisor import Supervisor
from kvrelay.services.runtime.network import bind, join_address


def start_redis(supervisor: Supervisor, host: str | None, cores: list[int]) -> str | None:
    """Returns its URL, or None if there is no server. `host` is where other nodes reach it."""
    if (server := find_redis_server()) is None:
        return None
    socket = HeldSocket("redis.sock")
    url = f"unix://{socket.address}"
    settings = "port 0\n"
    if host:
        with bind(host, 0, "--redis-url") as probe:
            port = probe.getsockname()[1]
        password = secrets.token_hex(24)
        url = f"redis://:{password}@{join_address(host, port)}"
        settings = f"bind {host}\nport {port}\nrequirepass {password}\n"
    config_fd = os.memfd_create("redis.conf")  # a command line would show the password
    os.write(config_fd, settings.encode())
    command = [server, str(descriptor_path(config_fd)), "--save", "", "--hz", "2"]
    command += ["--dir", str(socket.folder), "--unixsocket", str(socket.folder / socket.name)]
    supervisor.start("redis", command, cores, socket=socket)
    supervisor.watch(until=lambda: not socket.is_awaited)
    return url

"""The Redis server that `serve` starts when it is given none."""

import os
import secrets

from kvrelay.launch.held_socket import HeldSocket, descriptor_path
from kvrelay.launch.host import find_redis_server
from kvrelay.launch.supervisor import Supervisor
from kvrelay.services.runtime.network import bind, join_address

_PASSWORD_BYTES = 24


def start_redis(supervisor: Supervisor, host: str | None, cores: list[int]) -> str | None:
    """Starts Redis and returns its URL, or returns None if no server is installed.

    It listens on a Unix socket. Given a `host` at which other nodes reach it, it listens there too,
    with a password.
    """
    program = find_redis_server()
    if program is None:
        return None
    unix_socket = HeldSocket("redis.sock")
    if host:
        with bind(host, 0, "--redis-url") as placeholder:
            port = placeholder.getsockname()[1]
        password = secrets.token_hex(_PASSWORD_BYTES)
        url = f"redis://:{password}@{join_address(host, port)}"
        settings = f"bind {host}\nport {port}\nrequirepass {password}\n"
    else:
        url = f"unix://{unix_socket.address}"
        settings = "port 0\n"

    settings_fd = os.memfd_create("redis.conf")  # A command line would show the password.
    os.write(settings_fd, settings.encode())
    command = [program, str(descriptor_path(settings_fd))]
    command += ["--save", ""]  # Nothing in it is worth keeping.
    command += ["--hz", "2"]  # An idle Redis then wakes less often.
    command += ["--dir", str(unix_socket.folder)]
    command += ["--unixsocket", str(unix_socket.bind_path)]
    supervisor.start("redis", command, cores=cores, unix_socket=unix_socket, reports_ready=False)
    supervisor.watch(until=lambda: not unix_socket.is_awaited)
    return url

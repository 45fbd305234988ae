"""Stands in for a container engine. Each container has its own network, host name and process
table. A bridge joins them, and nothing leads from it to this machine's network.
"""

import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import psutil

from kvrelay.launch.host import find_redis_server
from support.forks import forked
from support.launcher import forked_into
from support.processes import KVRELAY, Process
from support.tools import lacking, output_of, tool

_OUTER = ["unshare", "--user", "--map-root-user", "--net"]
_OWN = ["unshare", "--uts", "--ipc", "--pid", "--mount-proc", "--fork", "--kill-child"]
_ENTRY = 'mount --bind "$1" /etc/hosts && hostname "$2" && shift 2 && exec "$@"'
_SUBNET = "10.78.0"


class Network(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._ip = tool("ip")
        self._hosts = folder / "hosts"
        probe = [tool("unshare"), *_OUTER[1:], *_OWN, self._ip, "link", "add", "type", "bridge"]
        if (tried := subprocess.run(probe, capture_output=True, text=True)).returncode:
            lacking(f"no namespaces can be made here: {tried.stderr}")
        self._hosts.write_text("127.0.0.1 localhost\n")
        self._holders = {}
        self._processes = {}
        self.addresses = {}
        self._switch = self._hold(_OUTER)
        bridge = f"link add bridge0 up type bridge\naddress add {_SUBNET}.1/24 dev bridge0"
        self._configure(self._switch, bridge)

    def add(self, name):
        """A host, which the others then know by this name."""
        number = len(self._holders) + 2
        self.addresses[name] = address = f"{_SUBNET}.{number}"
        self._holders[name] = pid = self._hold([*_enter(self._switch), "unshare", "--net"])
        cable = f"link add port{number} up master bridge0 type veth peer name eth0 netns {pid}"
        self._configure(self._switch, cable)
        self._configure(pid, f"address add {address}/24 dev eth0\nlink set eth0 up\nlink set lo up")
        with self._hosts.open("a") as hosts:
            hosts.write(f"{address} {name}\n")

    def start(self, name, command, environment=None, launch=forked):
        """Starts a container. If its command is `kvrelay` itself, `launch` forks that."""
        holder_pid = self._holders[name]
        if command[0] == "kvrelay":
            container = {"holder_pid": holder_pid, "hosts_path": str(self._hosts), "hostname": name}
            launch = forked_into(launch, container=container)
            process = Process(_program(command), environment, launch=launch)
        else:
            inside = [*_OWN, "sh", "-c", _ENTRY, "sh", self._hosts, name, *_program(command)]
            process = Process([*_enter(holder_pid), *inside], environment)
        self._processes[name] = self.enter_context(process)
        self.callback(process.popen.kill)  # unshare passes on no gentler signal
        return process

    def check(self, name, command):
        """Whether a health check passes there."""
        inside = [*_enter(self._holders[name]), *_program(command)]
        return subprocess.run(inside, capture_output=True).returncode == 0

    def terminate(self, name):
        (first,) = psutil.Process(self._processes[name].popen.pid).children()
        first.terminate()

    def kill(self, name):
        """Ends a container as a crash would. Its host stays, so it can be started again."""
        (first,) = psutil.Process(self._processes[name].popen.pid).children()
        first.kill()
        self._processes[name].popen.wait()

    def publish(self, name, port):
        """Returns an address on this machine's loopback."""
        relay = [sys.executable, "-I", Path(__file__).with_name("port_relay.py")]
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [*_enter(self._switch), *relay, self.addresses[name], str(port)]
            self.callback(self.enter_context(subprocess.Popen(command, stdin=listener)).kill)
            return f"127.0.0.1:{listener.getsockname()[1]}"

    def received_bytes(self, name):
        table = Path(f"/proc/{self._holders[name]}/net/dev").read_text()
        return int(table.partition("eth0:")[2].split()[0])

    def _hold(self, unshare):
        """A namespace lives as long as this `cat`, which ends with the tests however they end."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        holder = self.enter_context(subprocess.Popen([*unshare, "cat"], **pipes))
        holder.stdin.write(b".")
        assert holder.stdout.read(1)
        return holder.pid

    def _configure(self, pid, lines):
        output_of(*_enter(pid), self._ip, "-batch", "-", input=lines + "\n")


def _enter(pid):
    return ["nsenter", f"--target={pid}", "--user", "--net", "--preserve-credentials"]


def _program(command):
    """With this machine's programs in place of the images'."""
    name, *arguments = map(str, command)
    if name in ("redis-server", "redis-cli"):
        server = Path(find_redis_server())
        name = server.with_name(server.name.replace("server", name.partition("-")[2]))
    return [*(KVRELAY if name == "kvrelay" else [name]), *arguments]

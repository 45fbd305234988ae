"""Two network namespaces with one link between them, and none to anywhere else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.processes import Process
from support.tools import lacking, tool

NEAR = "10.77.0.1"
FAR = "10.77.0.2"
DEVICE = "link0"  # The link has this name at both ends.
_UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount"]
_MOUNT = "mount -t sysfs sysfs /sys"  # UCX looks for network devices there.
_INSIDE = "KVRELAY_TEST_ISOLATED"


def in_namespaces(*options):
    """Returns the prefix of a command that is to have these namespaces of its own."""
    command = [tool("unshare"), "--user", "--map-root-user", *options]
    if subprocess.run([*command, "true"]).returncode:
        lacking("no namespaces can be made here")
    return command


def after_mounting(script):
    """Returns the prefix of a command that is to follow this script, with mounts of its own."""
    return [*in_namespaces("--mount"), "sh", "-c", f'{script} && exec "$@"', "sh"]


def isolate():
    """Runs this program again in a namespace of its own. Returns False if none can be made."""
    if os.environ.get(_INSIDE):
        subprocess.run(_MOUNT.split(), check=True)
        _ip([], "link set lo up")
        return True
    probe = [*_UNSHARE, "sh", "-c", f"{_MOUNT} && ip link add type veth"]
    if not all(map(shutil.which, ["unshare", "nsenter", "ip"])):
        return False
    if subprocess.run(probe, capture_output=True).returncode:
        return False
    return os.execvpe("unshare", [*_UNSHARE, *sys.orig_argv], os.environ | {_INSIDE: "1"})


class FarSide(Process):
    """The second namespace. `enter` goes before a command that is to run there."""

    def __init__(self):
        assert os.environ.get(_INSIDE), "call isolate() first"
        script = f"{_MOUNT} && echo up && exec sleep infinity"
        super().__init__(["unshare", "--net", "--mount", "sh", "-c", script])
        pid = str(self.popen.pid)
        self.expect("^up")
        self.enter = ["nsenter", "--target", pid, "--net", "--mount", f"--wd={Path.cwd()}"]
        _ip([], f"link add {DEVICE} type veth peer name {DEVICE} netns {pid}")
        for side, address in (([], NEAR), (self.enter, FAR)):
            _ip(side, f"address add {address}/30 dev {DEVICE}")
            _ip(side, f"link set {DEVICE} up")
            _ip(side, "link set lo up")

    def __exit__(self, *_):
        self.popen.kill()  # As a shell's background job, it would ignore SIGINT.
        super().__exit__()

    def cut(self):
        """Sends packets to a hardware address that nobody has, so that neither side is told."""
        for side, peer in (([], FAR), (self.enter, NEAR)):
            _ip(side, f"neighbour replace {peer} lladdr 02:00:00:00:00:01 dev {DEVICE}")

    def mend(self):
        for side, peer in (([], FAR), (self.enter, NEAR)):
            _ip(side, f"neighbour delete {peer} dev {DEVICE}")


def _ip(side, command):
    subprocess.run([*side, "ip", *command.split()], check=True)

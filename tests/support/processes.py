"""Real kvrelay processes on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import psutil
import redis

from kvrelay.launch.host import find_redis_server
from support.front import Front, eventually

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KVRELAY = [sys.executable, "-P", "-m", "kvrelay"]
ANY_PORTS = ["--port", "0", "--grpc-port", "0"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_kvrelay(*args):
    return subprocess.run([*KVRELAY, *map(str, args)], capture_output=True, text=True, timeout=200)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    def __init__(self, command, env=None, cwd=None):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = subprocess.Popen(
            list(map(str, command)),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.send_signal(signal.SIGINT)  # SIGTERM would wait for open requests
        try:
            self.popen.wait(10)
        finally:
            self.popen.kill()
            print(self.output)  # pytest shows it if the test fails
            self._log.close()

    @property
    def output(self):
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def expect(self, pattern):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"it ended without printing {pattern!r}:\n{self.output}"
            return match

        return eventually(found, 200)

    @property
    def address(self):
        return self.expect(r"Ready at ([^\s\"]+)[\n\"]")[1]


class Served(Front):
    """`kvrelay serve`, started and ready."""

    def __init__(self, model, *flags, command=KVRELAY, key="", **options):
        with ExitStack() as stack:
            process = Process([*command, "serve", model, *ANY_PORTS, *flags], **options)
            self.process = stack.enter_context(process)
            match = process.expect(r"OpenAI +(\S+)/v1\n +gRPC +(\S+)\n")
            super().__init__(match[2], match[1], key)
            self._stack = stack.pop_all()

    def __exit__(self, *_):
        super().__exit__()
        self._stack.close()


class RedisServer:
    def __init__(self, host="127.0.0.1"):
        self._host, self._port = host, free_port()
        self.url = f"redis://{host}:{self._port}"
        self.client = redis.Redis.from_url(self.url)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        server = find_redis_server()
        assert server, "no Redis server: run the tests with `make test`"
        where = ["--bind", self._host, "--port", self._port, "--protected-mode", "no"]
        self._process = Process([server, *where, "--save", ""])
        self._process.expect("Ready to accept")

    def stop(self):
        self._process.__exit__()

    def signal(self, signum):
        self._process.popen.send_signal(signum)


class Services(ExitStack):
    """Services started one by one, and joined through Redis."""

    def __init__(self, env=None, redis_host="127.0.0.1"):
        super().__init__()
        self.redis = self.enter_context(RedisServer(redis_host))
        self._env = env

    def start(self, *args, program=KVRELAY, redis=True):
        command = [*program, *args, *(["--redis-url", self.redis.url] if redis else [])]
        return self.enter_context(Process(command, self._env))

    def start_workers(self, *commands, program=KVRELAY):
        workers = [self.start(*command, program=program) for command in commands]
        assert all(worker.address for worker in workers)
        return workers

    def start_front(self, *router_flags, redis=True):
        router = self.start("router", "--grpc-port", 0, *router_flags, redis=redis)
        gateway = self.enter_context(
            Process([*KVRELAY, "gateway", "--port", 0, "--router", router.address])
        )
        front = self.enter_context(Front(router.address, f"http://{gateway.address}"))
        front.router, front.gateway = router, gateway
        return front

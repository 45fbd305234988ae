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
from support.forks import forked
from support.front import Front, eventually

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KVRELAY = [sys.executable, "-P", "-m", "kvrelay"]
ANY_PORTS = ["--port", "0", "--grpc-port", "0"]
_START_TIMEOUT_S = 200
_STOP_TIMEOUT_S = 10


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def run_kvrelay(*args):
    command = [*KVRELAY, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=_START_TIMEOUT_S)


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Process:
    """A process whose output is kept. `launch` may be one of support.forks, which are quicker."""

    def __init__(self, command, env=None, cwd=None, launch=subprocess.Popen):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self.popen = launch(
            list(map(str, command)),
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env=os.environ | (env or {}),
            cwd=cwd,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.popen.send_signal(signal.SIGINT)  # SIGTERM would wait for open requests.
        try:
            self.popen.wait(_STOP_TIMEOUT_S)
        finally:
            self.popen.kill()
            print(self.output)  # pytest shows it if the test fails.
            self._log.close()

    @property
    def output(self):
        fd = self._log.fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0).decode(errors="replace")

    def expect(self, pattern):
        """Waits until the output matches, and returns the match."""

        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, f"it ended without printing {pattern!r}:\n{self.output}"
            return match

        return eventually(found, _START_TIMEOUT_S)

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
            super().__init__(grpc_address=match[2], url=match[1], key=key)
            self._stack = stack.pop_all()

    def __exit__(self, *_):
        super().__exit__()
        self._stack.close()


class RedisServer:
    """A Redis server that keeps its port when it is stopped and started again."""

    def __init__(self, host="127.0.0.1"):
        self._host = host
        self._port = free_port()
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
    """Services that are started one by one, and find each other through Redis."""

    def __init__(self, env=None, redis_host="127.0.0.1", launch=subprocess.Popen):
        super().__init__()
        self.redis = self.enter_context(RedisServer(redis_host))
        self._env = env
        self._launch = launch

    def start(self, *args, program=KVRELAY, redis=True, launch=None):
        """Starts a service, and does not wait for it."""
        redis_flags = ["--redis-url", self.redis.url] if redis else []
        command = [*program, *args, *redis_flags]
        return self.enter_context(Process(command, self._env, launch=launch or self._launch))

    def start_workers(self, *commands, **options):
        """Starts the workers side by side, and waits until all are ready."""
        workers = [self.start(*command, **options) for command in commands]
        assert all(worker.address for worker in workers)
        return workers

    def start_front(self, *router_flags, redis=True):
        """Starts a router and its gateway, and returns their client."""
        router = self.start("router", "--grpc-port", 0, *router_flags, redis=redis)
        command = [*KVRELAY, "gateway", "--port", 0, "--router", router.address]
        gateway = self.enter_context(Process(command, launch=self._launch))
        front = self.enter_context(Front(router.address, f"http://{gateway.address}"))
        front.router = router
        front.gateway = gateway
        return front


class Cluster(Front):
    """The services of `kvrelay serve`, forked and with no supervisor. It is ready in a fraction of
    the time that Served takes, so it is for every test that is not about `serve` itself.
    """

    def __init__(
        self, model, *worker_flags, prefill_workers=1, decode_workers=1, router_flags=(), env=None
    ):
        prefill = ["prefill", model, *worker_flags]
        decode = ["decode", model, *worker_flags, *([] if prefill_workers else ["--colocated"])]
        with ExitStack() as stack:
            services = stack.enter_context(Services(env, launch=forked))
            commands = [prefill] * prefill_workers + [decode] * decode_workers
            workers = services.start_workers(*commands)
            known = [f"--worker={worker.address}" for worker in workers]
            router = services.start("router", "--grpc-port=0", *known, *router_flags)
            gateway = services.start("gateway", "--port=0", "--router", router.address, redis=False)
            super().__init__(router.address, f"http://{gateway.address}")
            self._stack = stack.pop_all()

    def __exit__(self, *_):
        super().__exit__()
        self._stack.close()

"""A cluster for one client alone: `kvrelay serve` as a child that cannot outlive this process."""

import re
import secrets
import signal
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from kvrelay.config.api import PublicSecurity
from kvrelay.config.commands import ServeConfig
from kvrelay.config.listen import NetworkOptions
from kvrelay.config.options import MAX_FLOAT
from kvrelay.errors import StartError
from kvrelay.launch.spawn import service_command, spawn

# These say who can reach a cluster, so the user's values do not count. With the Redis of another
# cluster, for one, that cluster's routers would find these workers.
FIXED_FIELDS = {
    *NetworkOptions.field_names(),
    *PublicSecurity.field_names(),
    "port",
    "grpc_port",
    "root_path",
}

_KEY_BYTES = 32
_STOP_TIMEOUT_S = 15.0
_URL_IN_SUMMARY = re.compile(rb"(http://127\.0\.0\.1:\d+)/v1\b")


@dataclass(frozen=True)
class PrivateCluster:
    url: str
    key: str = field(repr=False)
    process: subprocess.Popen[bytes]

    def has_ended(self) -> bool:
        return self.process.poll() is not None


@contextmanager
def private_cluster(options: ServeConfig) -> Iterator[PrivateCluster]:
    """Starts the cluster, which shows its own progress on standard error, and waits for it."""
    key = secrets.token_urlsafe(_KEY_BYTES)
    config = _private_config(options, key)
    process = spawn(
        service_command(config), config.secret_environment(), cores=(), stdout=subprocess.PIPE
    )
    # While the child starts, SIGINT would end it with a traceback.
    stop_signal = signal.SIGTERM
    with process:
        try:
            url = _wait_for_url(process)
            stop_signal = signal.SIGINT  # Now SIGTERM would make it drain.
            yield PrivateCluster(url, key, process)
        finally:
            _stop(process, stop_signal)


def _private_config(options: ServeConfig, key: str) -> ServeConfig:
    settings = {name: ServeConfig.model_fields[name].default for name in FIXED_FIELDS}
    settings |= {"port": 0, "grpc_port": 0, "api_key": (key,)}
    if "share_cache_across_keys" not in options.model_fields_set:
        # The key is new at each run. As part of the pages' hashes, it would hide the disk cache's.
        settings["share_cache_across_keys"] = True
    if "queue_timeout" not in options.model_fields_set:
        settings["queue_timeout"] = MAX_FLOAT  # Requests wait only for others of the same client.
    return options.extract(ServeConfig, **settings)


def _wait_for_url(process: subprocess.Popen[bytes]) -> str:
    assert process.stdout is not None
    for line in process.stdout:
        if found := _URL_IN_SUMMARY.search(line):
            return found[1].decode()
    status = process.wait()
    how = f": {signal.Signals(-status).name} ended it" if status < 0 else ""
    raise StartError(f"The private cluster did not start{how}.")


def _stop(process: subprocess.Popen[bytes], stop_signal: int) -> None:
    try:
        process.send_signal(stop_signal)
        with suppress(subprocess.TimeoutExpired):
            process.wait(_STOP_TIMEOUT_S)
    finally:
        process.kill()

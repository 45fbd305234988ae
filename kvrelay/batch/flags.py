"""The flags of `kvrelay run-batch`."""

import re
from typing import Annotated

from pydantic import AfterValidator

from kvrelay.config.api import API_KEY_VARIABLES
from kvrelay.config.commands import ServeConfig
from kvrelay.config.options import MAX_INT, REQUIRED, Options, flag, seconds_flag
from kvrelay.config.server import ServerUrlOptions

_DEFAULT_MAX_INFLIGHT = 1024
_RETRY_TIMEOUT_S = 30.0
# A private cluster restarts a worker that has died, which then has to load the model again.
_PRIVATE_RETRY_TIMEOUT_S = 600.0


def _check_file_name(text: str) -> str:
    if not text:
        raise ValueError("the name is empty")
    if re.match(r"\w+://", text):
        raise ValueError("a URL is not supported. Give a local file, and copy it yourself")
    return text


FileName = Annotated[str, AfterValidator(_check_file_name)]


class BatchOptions(Options):
    """The batch."""

    input_file: FileName = flag(
        REQUIRED, "the requests, one on each line; - is stdin", metavar="FILE", aliases=["-i"]
    )
    output_file: FileName = flag(
        REQUIRED,
        "the results; a run goes on from those that are there already; - is stdout",
        metavar="FILE",
        aliases=["-o"],
    )
    drop_stale: bool = flag(False, "remove answers whose line or model has changed")
    max_inflight: int | None = flag(
        None,
        f"most requests at the server at once (default {_DEFAULT_MAX_INFLIGHT}, or twice what the "
        "private cluster runs at once if that is more)",
        ge=1,
        le=MAX_INT,
    )
    retry_timeout: float | None = seconds_flag(
        None,
        "how long to wait for a server that has gone away or stays full "
        f"(default {_RETRY_TIMEOUT_S:g}, or {_PRIVATE_RETRY_TIMEOUT_S:g} for the private cluster)",
    )
    model: str = flag(
        "",
        "start a private cluster for this hub name or folder, with the flags of `serve` below",
        metavar="MODEL",
    )


class RunningServerOptions(ServerUrlOptions):
    """The server."""

    api_key: tuple[str, ...] = flag(
        (), "the server's key, if it has one", metavar="KEY", secret_variables=API_KEY_VARIABLES
    )


class BatchConfig(BatchOptions, RunningServerOptions, ServeConfig):
    command = "run-batch"

    @property
    def inflight_limit(self) -> int:
        if self.max_inflight:
            return self.max_inflight
        decode_workers = (self.decode_workers or 1) * self.data_parallel_size
        return max(_DEFAULT_MAX_INFLIGHT, 2 * self.max_num_seqs * decode_workers)

    @property
    def patience_s(self) -> float:
        if self.retry_timeout is not None:
            return self.retry_timeout
        return _PRIVATE_RETRY_TIMEOUT_S if self.model else _RETRY_TIMEOUT_S

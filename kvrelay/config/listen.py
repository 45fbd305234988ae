"""Where a service listens, and how the other services find it."""

import re
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator

from kvrelay.config.api import REDIS_URL_VARIABLE
from kvrelay.config.options import Options, flag

LOOPBACK = "127.0.0.1"
MAX_PORT = 65535


@dataclass(frozen=True)
class Listen:
    """The address of one server."""

    host: str
    port: int  # 0 picks a free port.
    advertise_host: str | None = None


def _check_address(text: str) -> str:
    if not re.fullmatch(r"[^/\s]+:\d+", text):
        raise ValueError(f"{text!r} is not HOST:PORT")
    return text


Address = Annotated[str, AfterValidator(_check_address)]


def port_flag(default: int, purpose: str) -> Any:
    help = f"port for {purpose}; 0 picks a free one"
    return flag(default, help, ge=0, le=MAX_PORT, metavar="PORT")


class NetworkOptions(Options):
    """The network."""

    host: str = flag(LOOPBACK, "where to listen")
    redis_url: str | None = flag(
        None,
        "redis://[:PASSWORD@]HOST:PORT, rediss:// or unix://PATH",
        metavar="URL",
        secret_variables=[REDIS_URL_VARIABLE],
    )


class HttpPortOptions(Options):
    """The network."""

    port: int = port_flag(8000, "the OpenAI API")


class GrpcPortOptions(Options):
    """The network."""

    grpc_port: int = port_flag(50051, "the gRPC API")


class GrpcServerOptions(NetworkOptions, GrpcPortOptions):
    """The network.

    These are the options of a router or a worker, which tells the other services its address.
    """

    advertise_host: str | None = flag(
        None,
        "where others reach this service (default --host, or this machine's address for 0.0.0.0)",
        metavar="HOST",
    )

    @property
    def listen(self) -> Listen:
        return Listen(self.host, self.grpc_port, self.advertise_host)

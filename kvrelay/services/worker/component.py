"""The interface of the parts that move a worker's KV: to and from its tiers, and other workers."""

from abc import ABC, abstractmethod

import grpc

from kvrelay.directory.publisher import Publisher
from kvrelay.engine.request import Request
from kvrelay.proto.v1 import inference_pb2, worker_pb2
from kvrelay.services.worker.sessions import RouterSession


class Component(ABC):
    """Connects the tiers, a side of the handoff or the fetcher to the rest of a worker.

    A worker without components computes every request that it is given from its prompt on.
    """

    def add_services(self, server: grpc.aio.Server) -> None:  # noqa: B027
        """Adds the gRPC services that other workers call."""

    def submit(self, request: Request, command: worker_pb2.Submit, session: RouterSession) -> bool:
        """Takes charge of a new request if it is this component's. Returns whether it is."""
        return False

    def cancel(self, request_id: str) -> bool:
        """Cancels an open request if this component has it now. Returns whether it has."""
        return False

    @abstractmethod
    def advance_handoffs(self) -> None:
        """Starts the handoffs that there is now room for."""

    @abstractmethod
    def tick(self, now_s: float) -> None:
        """Checks deadlines. It is called a few times a second."""

    @abstractmethod
    def describe(self, status: inference_pb2.WorkerInfo) -> None:
        """Adds this component's counts to the worker's status."""

    def add_rates(self, rates: worker_pb2.Rates) -> None:  # noqa: B027
        """Fills in the rates that this component measures."""

    def join_directory(self, publisher: Publisher) -> None:  # noqa: B027
        """Adds this component's tiers to what the worker lists in Redis, if there is a Redis."""

    def has_unfinished_work(self) -> bool:
        """Says whether a draining worker should wait for it, within its grace time."""
        return False

    def handoff_owners(self) -> dict[str, str]:
        """Returns, for the directory, the worker that owns each open handoff's pages now."""
        return {}

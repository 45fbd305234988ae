"""Runs steps on a back end that computes on the host, in the thread that calls it."""

from collections.abc import Callable

from kvrelay.engine.batch import ScheduledBatch
from kvrelay.engine.runner.runner import Runner
from kvrelay.engine.sampling.rows import MaskSource, SampledTokens
from kvrelay.engine.sampling.sampler import HostSampler
from kvrelay.engine.spec_decode.proposer import Proposer
from kvrelay.graph.floats import Floats
from kvrelay.kernels.backend import Backend


class HostForwardPass:
    """A forward pass has ended when its call returns, so there is nothing to wait for."""

    max_steps_in_flight = 1

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def enter_thread(self) -> None:
        """Any thread can call a host's back end."""

    def launch(self, batch: ScheduledBatch) -> Floats:
        return self.backend.forward(batch)

    def end_launch(self, batch: ScheduledBatch, sampled: SampledTokens) -> Callable[[], None]:
        return lambda: None

    def progress(self) -> None:
        return None


def host_runner(
    backend: Backend, masks: MaskSource | None = None, proposer: Proposer | None = None
) -> Runner:
    return Runner(HostForwardPass(backend), HostSampler(masks), proposer)

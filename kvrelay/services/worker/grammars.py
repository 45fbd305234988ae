"""Holds a request back until its grammar is compiled, so that no step has to wait for that."""

import asyncio
from collections.abc import Callable
from functools import partial

from kvrelay.engine.sampling.masks import Compiled, Masks
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.runtime.work_queue import WorkQueue

# One for each of the tiers in which routers have tried the grammars, so that a cheap grammar never
# waits for an expensive one. A router's own tiers pace the grammars, which bounds these queues.
_COMPILERS = (
    WorkQueue("grammar", threads=2),
    WorkQueue("grammar", niceness=5),
    WorkQueue("grammar", niceness=10),
)


class GrammarGate:
    """For one session."""

    def __init__(self, masks: Masks, obey: Callable[[worker_pb2.Command], None]) -> None:
        self._masks, self._obey = masks, obey
        self._held: dict[str, asyncio.Future[Compiled]] = {}

    def handle(self, command: worker_pb2.Command) -> None:
        request = command.submit.request
        grammar = request.constraint.grammar
        compiled = self._masks.find(grammar)  # this holds it until the request keeps it
        if compiled or not grammar:
            if held := self._held.pop(command.cancel, None):
                held.cancel()
            self._obey(command)
            return

        def release(compiling: asyncio.Future[Compiled]) -> None:
            if self._held.pop(request.id, None):
                self._obey(command)  # `compiling` holds the grammar until the request keeps it

        compiler = _COMPILERS[request.constraint.grammar_tier]
        compiling = compiler.submit(partial(self._masks.prepare, grammar), cost=len(grammar))
        self._held[request.id] = asyncio.wrap_future(compiling)
        self._held[request.id].add_done_callback(release)

    def close(self) -> None:
        while self._held:
            self._held.popitem()[1].cancel()

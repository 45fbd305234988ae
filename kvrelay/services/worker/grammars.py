"""Holds a request back until its grammar is compiled, so that no step has to wait for that."""

import asyncio
from collections.abc import Callable
from functools import partial

from kvrelay.engine.sampling.masks import CompiledGrammar, Masks
from kvrelay.proto.v1 import worker_pb2
from kvrelay.services.runtime.work_queue import WorkQueue

# There is one for each of the tiers in which routers have tried the grammars, so that a cheap
# grammar never waits for an expensive one. A router's own tiers set the pace, which bounds these.
_COMPILERS = (
    WorkQueue("grammar", threads=2),
    WorkQueue("grammar", niceness=5),
    WorkQueue("grammar", niceness=10),
)


class GrammarGate:
    """Passes one session's commands on, each as soon as the grammar that it needs is compiled."""

    def __init__(self, masks: Masks, forward: Callable[[worker_pb2.Command], None]) -> None:
        self._masks = masks
        self._forward = forward
        self._compiling: dict[str, asyncio.Future[CompiledGrammar]] = {}  # Keyed by request id.

    def handle(self, command: worker_pb2.Command) -> None:
        if cancelled := self._compiling.pop(command.cancel, None):
            cancelled.cancel()
        grammar = command.submit.request.constraint.grammar
        # This variable keeps a compiled grammar alive until the request holds it.
        compiled = self._masks.find(grammar)
        if grammar and compiled is None:
            self._hold_back(command)
        else:
            self._forward(command)

    def close(self) -> None:
        for compiling in self._compiling.values():
            compiling.cancel()
        self._compiling.clear()

    def _hold_back(self, command: worker_pb2.Command) -> None:
        request = command.submit.request
        grammar = request.constraint.grammar

        def on_compiled(_: asyncio.Future[CompiledGrammar]) -> None:
            # The future keeps the compiled grammar alive until the request holds it.
            if self._compiling.pop(request.id, None):
                self._forward(command)

        compiler = _COMPILERS[request.constraint.grammar_tier]
        compiling = compiler.submit(partial(self._masks.prepare, grammar), cost=len(grammar))
        self._compiling[request.id] = asyncio.wrap_future(compiling)
        self._compiling[request.id].add_done_callback(on_compiled)

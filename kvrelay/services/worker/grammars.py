"""Holds a request back until its grammar is ready, so that no step has to wait for that.

A grammar is ready when it is compiled, and has followed the reply so far of a request that moved.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvrelay.engine.sampling.masks import CompiledGrammar, GrammarState, Masks
from kvrelay.proto.v1 import generation_pb2, worker_pb2
from kvrelay.services.runtime.work_queue import WorkQueue

# There is one for each of the tiers in which routers have tried the grammars, so that a cheap
# grammar never waits for an expensive one. A router's own tiers set the pace, which bounds these.
_COMPILERS = (
    WorkQueue("grammar", threads=2),
    WorkQueue("grammar", niceness=5),
    WorkQueue("grammar", niceness=10),
)
# A client may have made up the reply that it resumes, so following one can take any time. Replies
# are followed in slices, and those that have had the fewest slices get extra turns.
_FOLLOWER = WorkQueue("grammar")
_SLICE_S = 0.01

# The state is that of a submitted request's grammar, if the gate has had to prepare it.
Forward = Callable[[worker_pb2.Command, GrammarState | None], None]


class GrammarGate:
    """Passes one session's commands on, each as soon as the grammar that it needs is ready."""

    def __init__(self, masks: Masks, forward: Forward) -> None:
        self._masks = masks
        self._forward = forward
        self._preparing: dict[str, asyncio.Task[None]] = {}  # Keyed by request id.

    def handle(self, command: worker_pb2.Command) -> None:
        if cancelled := self._preparing.pop(command.cancel, None):
            cancelled.cancel()
        request = command.submit.request
        grammar = request.constraint.grammar
        # This variable keeps a compiled grammar alive until the request holds it.
        compiled = self._masks.find(grammar)
        if grammar and (compiled is None or request.resumed):
            self._preparing[request.id] = asyncio.create_task(self._hold_back(command, compiled))
        else:
            self._forward(command, None)

    def close(self) -> None:
        for preparing in self._preparing.values():
            preparing.cancel()
        self._preparing.clear()

    async def _hold_back(
        self, command: worker_pb2.Command, compiled: CompiledGrammar | None
    ) -> None:
        request = command.submit.request
        state = GrammarState(compiled or await self._compile(request.constraint))
        if request.resumed:
            await self._catch_up(state, list(request.resumed))
        del self._preparing[request.id]
        self._forward(command, state)

    async def _compile(self, constraint: generation_pb2.Constraint) -> CompiledGrammar:
        compiler = _COMPILERS[constraint.grammar_tier]
        prepare = partial(self._masks.prepare, constraint.grammar)
        return await asyncio.wrap_future(compiler.submit(prepare, cost=len(constraint.grammar)))

    async def _catch_up(self, state: GrammarState, reply: Sequence[int]) -> None:
        def follow_slice() -> bool:
            is_done = self._masks.catch_up(state, reply, _SLICE_S)
            if not is_done:
                time.sleep(_SLICE_S)  # llguidance holds the GIL, which the steps need too.
            return is_done

        slice_count = 0
        while not await asyncio.wrap_future(_FOLLOWER.submit(follow_slice, cost=slice_count)):
            slice_count += 1

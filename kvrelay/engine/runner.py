"""Runs a step's plan on a back end, and owns the memory behind the pages."""

import mmap
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kvrelay.engine.request import Token
from kvrelay.engine.sampler import sample
from kvrelay.engine.step import Plan
from kvrelay.kernels.backend import Backend, Program, allocate
from kvrelay.kernels.choice import REFERENCE, library_path
from kvrelay.kernels.cpu.native import NativeBackend
from kvrelay.kernels.ops import Weight
from kvrelay.kernels.reference import ReferenceBackend
from kvrelay.models.registry import Model


@dataclass(frozen=True)
class RunnerSettings:
    kernels: str
    dtype: str
    pages: int
    max_model_len: int
    max_step_tokens: int
    threads: int


class Runner:
    def __init__(
        self, model: Model, read: Callable[[Weight], torch.Tensor], settings: RunnerSettings
    ) -> None:
        dtype = getattr(torch, settings.dtype)
        pages = settings.pages + 1  # and the null page
        self.pools = [allocate((pages, *group.page_shape), dtype) for group in model.layout.groups]
        for pool in self.pools:
            # Touched now: a first touch can take milliseconds on a virtual machine, and would stall
            # a stream. A lack of memory shows at the start, too.
            pool.view(-1).view(torch.uint8)[:: mmap.PAGESIZE] = 0
        program = Program(
            model.graph,
            model.layout,
            self.pools,
            read,
            dtype,
            settings.max_model_len,
            settings.max_step_tokens,
            settings.threads,
        )
        path = None if settings.kernels == REFERENCE else library_path(settings.kernels)
        self.backend: Backend = NativeBackend(program, path) if path else ReferenceBackend(program)

    def run(self, plan: Plan) -> dict[str, Token | None]:
        draws = [(chunk.request_id, chunk.draw) for chunk in plan if chunk.draw]
        rows = zip(draws, self.backend.forward(plan), strict=True)
        return {request_id: sample(logits, draw) for (request_id, draw), logits in rows}

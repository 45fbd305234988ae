"""Refuses a graph that a back end cannot run. Finding out imports neither torch nor Triton."""

from dataclasses import dataclass
from typing import Literal

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.kernels.cpu import supported_ops as cpu
from kvrelay.kernels.cuda import supported_ops as cuda
from kvrelay.kernels.reference import supported_ops as reference

BackendName = Literal["cuda", "native", "reference"]


@dataclass(frozen=True)
class Declaration:
    """What one back end runs, and how a message refers to it."""

    title: str
    flag: str  # that selects it
    supported_ops: frozenset[type[ops.Op]]


DECLARATIONS: dict[BackendName, Declaration] = {
    "cuda": Declaration("the CUDA back end", "--device cuda", cuda.SUPPORTED_OPS),
    "native": Declaration("the native CPU back end", "--device cpu", cpu.SUPPORTED_OPS),
    "reference": Declaration(
        "the reference back end", "--kernels reference", reference.SUPPORTED_OPS
    ),
}


def check_ops(graph: Graph, backend: BackendName) -> None:
    """Raises StartError, with a line for each op of the graph that this back end lacks."""
    chosen = DECLARATIONS[backend]
    problems = [
        f"The model needs {_describe(node)}, which {chosen.title} does not have. "
        + _where_it_runs(type(node))
        for node in graph.nodes
        if type(node) not in chosen.supported_ops
    ]
    if problems:
        raise StartError("\n".join(dict.fromkeys(problems)))


def _describe(node: ops.Node) -> str:
    description = f"the op {type(node).__name__}"
    if isinstance(node, ops.Input | ops.Output):
        description += f" (for {node.name!r})"
    return description


def _where_it_runs(op: type[ops.Op]) -> str:
    backends = [
        f"{declaration.title} ({declaration.flag})"
        for declaration in DECLARATIONS.values()
        if op in declaration.supported_ops
    ]
    if not backends:
        return "No back end has it."
    return f"It runs on {' and on '.join(backends)}."

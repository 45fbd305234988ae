"""What each back end declares that it runs, and how a model that needs more is refused."""

import subprocess
import sys
from dataclasses import dataclass, replace

import pytest

from kvrelay.cli import flags
from kvrelay.config.engine import EngineOptions
from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.graph.graph import Graph
from kvrelay.kernels.choice import REFERENCE
from kvrelay.kernels.cpu.handlers import HANDLERS as NATIVE_HANDLERS
from kvrelay.kernels.op_support import DECLARATIONS, check_ops
from kvrelay.kernels.reference.handlers import HANDLERS as REFERENCE_HANDLERS
from kvrelay.launch import checks
from kvrelay.launch.display import Display
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import Model, describe_model
from kvrelay.preflight.memory.worker import size_worker
from support.forward import NATIVE_HERE, logits_at, open_model
from support.reports import planned


@dataclass(frozen=True, eq=False)
class Negate(ops.Transform):
    """An op that no back end has."""


NATIVE_LACKS_IT = "The model needs the op Negate, which the native CPU back end does not have. "
NOBODY_HAS_IT = NATIVE_LACKS_IT + "No back end has it."


@pytest.fixture
def negated_llama(tiny, monkeypatch):
    """The folder of a model whose graph ends in Negate, in this process."""
    build = Model.graph.func
    monkeypatch.setattr(Model.graph, "func", lambda model: Graph(Negate(build(model).logits)))
    return tiny("llama")


def declare_negate(monkeypatch, backend):
    declaration = DECLARATIONS[backend]
    extended = replace(declaration, supported_ops=declaration.supported_ops | {Negate})
    monkeypatch.setitem(DECLARATIONS, backend, extended)


def test_each_cpu_back_end_declares_the_ops_that_it_has_handlers_for():
    assert DECLARATIONS["native"].supported_ops == NATIVE_HANDLERS.keys()
    assert DECLARATIONS["reference"].supported_ops == REFERENCE_HANDLERS.keys()


def test_the_reference_back_end_can_check_every_op_of_the_others():
    for declaration in DECLARATIONS.values():
        assert declaration.supported_ops <= DECLARATIONS["reference"].supported_ops


def test_reading_the_declarations_imports_neither_torch_nor_triton():
    script = "import sys, kvrelay.kernels.op_support; print({'torch', 'triton'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_plan_names_the_op_the_back_end_and_those_that_have_it(negated_llama, monkeypatch):
    assert planned(negated_llama, "--device", "cpu")["problems"] == [NOBODY_HAS_IT]

    declare_negate(monkeypatch, "reference")
    elsewhere = "It runs on the reference back end (--kernels reference)."
    assert planned(negated_llama, "--device", "cpu")["problems"] == [NATIVE_LACKS_IT + elsewhere]
    assert planned(negated_llama, "--gpus", "1xH100")["problems"] == [
        f"The model needs the op Negate, which the CUDA back end does not have. {elsewhere}"
    ]
    assert planned(negated_llama, "--kernels", REFERENCE)["fits"]


def test_serve_refuses_before_it_starts_anything(negated_llama):
    words = ["serve", str(negated_llama), "--device", "cpu", "--port", "0", "--grpc-port", "0"]
    with pytest.raises(StartError, match=NOBODY_HAS_IT):
        checks.check(flags.parse(words), Display())


def test_a_worker_refuses_as_it_sizes_its_pools(negated_llama):
    model = describe_model(negated_llama)
    with pytest.raises(StartError, match=NOBODY_HAS_IT):
        size_worker(model, EngineOptions(device="cpu"), open_weights(model))


@pytest.mark.parametrize("kernels", [REFERENCE, NATIVE_HERE[0]])
def test_a_back_end_that_is_opened_directly_refuses_too(negated_llama, kernels):
    with pytest.raises(StartError, match="needs the op Negate"):
        open_model(negated_llama, kernels, "float32")


def test_a_new_op_runs_once_a_back_end_has_a_handler_for_it(tiny, negated_llama, monkeypatch):
    declare_negate(monkeypatch, "reference")
    monkeypatch.setitem(REFERENCE_HANDLERS, Negate, lambda node, step: -step.values[node.x])
    negated = logits_at(open_model(negated_llama, REFERENCE, "float32"), [[5, 6]], [[2]])
    monkeypatch.undo()
    plain = logits_at(open_model(tiny("llama"), REFERENCE, "float32"), [[5, 6]], [[2]])
    assert (negated[0, 2] == -plain[0, 2]).all()


def test_a_named_output_is_refused_by_name_where_it_is_not_supported(monkeypatch):
    cuda = DECLARATIONS["cuda"]
    without_outputs = replace(cuda, supported_ops=cuda.supported_ops - {ops.Output})
    monkeypatch.setitem(DECLARATIONS, "cuda", without_outputs)
    embed = ops.Embed(ops.Weight("table", (4, 6)))
    with pytest.raises(StartError) as raised:
        check_ops(Graph(ops.SampledRows(embed), {"hidden": embed}), "cuda")
    assert str(raised.value) == (
        "The model needs the op Output (for 'hidden'), which the CUDA back end does not have. "
        "It runs on the native CPU back end (--device cpu) "
        "and on the reference back end (--kernels reference)."
    )

"""What a start checks on the card, under the interpreter and with kernels that are made faulty."""

import logging
import os
from unittest import mock

import pytest

from kvrelay.errors import StartError
from kvrelay.graph import ops
from kvrelay.kernels.cuda.tiles import TileConfig
from support.interpreter import interpreted

pytestmark = [pytest.mark.triton, pytest.mark.slow]

# The interpreter is otherwise offered one tile, which leaves nothing to tune.
MATMUL_TILES = [TileConfig(64, 32, warps=4, stages=1), TileConfig(32, 32, warps=4, stages=1)]


def _start(folder, node, layer_type, distort):
    """Checks a model of one node. `distort(batch)` gives a factor for the node's results.

    Returns whether it is exact, the warnings, and the tuned tiles.
    """
    from kvrelay.gpucheck.layers import SMALL
    from kvrelay.kernels.cuda import layers
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.opening import check_and_tune
    from kvrelay.kernels.cuda.probe import Probe

    build = layers.LAYER_BUILDERS[layer_type]

    def build_faulty(node, context):
        layer = build(node, context)
        return lambda batch, results: layer(batch, results) * distort(batch)

    device = Device("float32")
    with (
        mock.patch.dict(layers.LAYER_BUILDERS, {layer_type: build_faulty}),
        mock.patch("kvrelay.kernels.cuda.matmul_tiles.candidates", return_value=MATMUL_TILES),
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder)),
        mock.patch.object(logging.getLogger("kvrelay.kernels.cuda.opening"), "warning") as warn,
    ):
        is_exact = check_and_tune(Probe(node).program("float32"), device, SMALL, lambda _: None)
    warnings = [call.args[0] % call.args[1:] for call in warn.call_args_list]
    return is_exact, warnings, device.tuned_tiles


def start_with_a_matmul(folder, rows, factor):
    from kvrelay.kernels.cuda.probe import random_input

    node = ops.Linear(random_input("x", 16), (ops.Projection(ops.Weight("w", (24, 16))),))
    return _start(
        folder, node, ops.Linear, lambda batch: factor if len(batch.tokens) == rows else 1
    )


def cases_that_differ(case, fault):
    from kvrelay.gpucheck.cases import CASES
    from kvrelay.gpucheck.layers import SMALL
    from kvrelay.kernels.cuda import layers
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.exactness import find_differences
    from kvrelay.kernels.cuda.lone_layer import LoneLayer

    def build_faulty(node, context):
        """A layer that gives each token's position, a little off in the steps with the fault."""

        def layer(batch, results):
            faults = {
                "batch": len(batch.replies) > 2,
                "chunk": any(
                    prompt.start and prompt.num_tokens == 1 for prompt in batch.host_prefills
                ),
                "reply": len(batch.decodes) > len(batch.replies),
            }
            return batch.positions[:, None] + (0.001 if faults[fault] else 0.0)

        return layer

    probe = CASES[case]
    with mock.patch.dict(layers.LAYER_BUILDERS, {type(probe.node): build_faulty}):
        layer = LoneLayer(probe, Device("float32"), SMALL)
    return [difference.case for difference in find_differences(layer)]


def test_a_sound_matmul_is_tuned_and_exact(tmp_path):
    is_exact, warnings, tuned_tiles = interpreted(start_with_a_matmul, tmp_path, 17, 1)
    assert is_exact and not warnings
    (file,) = (tmp_path / "kvrelay" / "tiles").iterdir()
    assert tuned_tiles and all(kind in file.read_text() for kind in tuned_tiles)


def test_a_matmul_whose_last_bit_depends_on_the_batch_starts_and_is_not_exact(tmp_path):
    is_exact, (warning,), _ = interpreted(start_with_a_matmul, tmp_path, 17, 1 + 2**-23)
    assert not is_exact
    assert "Linear (24 x 16) differs between steps of 17 and of 199 rows" in warning


@pytest.mark.parametrize("factor", [1.01, float("nan")])
def test_a_matmul_that_is_wrong_in_steps_of_one_size_refuses_the_start(tmp_path, factor):
    with pytest.raises(StartError, match=r"steps of 17 .* would give wrong answers"):
        interpreted(start_with_a_matmul, tmp_path, 17, factor)


@pytest.mark.parametrize("case", ["attention", "delta net"])
@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("batch", "in a batch"),
        ("chunk", "under another chunking of the prompt"),
        ("reply", "with many reply rows in a segment"),
    ],
)
def test_a_layer_with_a_cache_is_caught_in_the_case_that_it_depends_on(case, fault, expected):
    assert interpreted(cases_that_differ, case, fault) == [expected]


def kinds_of_model_and_of_start(folder, quantization):
    """Skips every launch, and so can take the sizes of a real start. Results are all zeros."""
    import torch

    from kvrelay.kernels.cuda import opening
    from kvrelay.kernels.cuda.backend import TritonBackend
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.lone_layer import StepSizes
    from kvrelay.models.registry import describe_model
    from support.forward import program_for

    class Idle(Device):
        def tile(self, kind, candidates):
            kinds.add(kind)
            return super().tile(kind, candidates)

        def launch(self, kernel, grid, **arguments):
            pass

    program = program_for(describe_model(folder), "float16", threads=1, quantization=quantization)
    kinds = set()
    backend = TritonBackend(program, Idle("float16"), max_sequences=256)
    backend.warm_up()
    backend.capture_cuda_graphs()
    model_kinds, kinds = kinds, set()
    with (
        mock.patch.object(opening, "check_kernels"),
        mock.patch.multiple(torch, empty=torch.zeros, empty_like=torch.zeros_like),
        mock.patch.dict(os.environ, XDG_CACHE_HOME=str(folder)),
    ):
        sizes = StepSizes(max_rows=program.settings.max_tokens, max_sequences=256)
        opening.check_and_tune(program, Idle("float16"), sizes, lambda _: None)
    return model_kinds, kinds


@pytest.mark.parametrize(
    ("name", "quantization"),
    [
        ("qwen3-next", None),
        ("deepseek-v3", "fp8"),
        ("llama4-scout", None),
        ("glm5", None),
        ("gemma4-small", None),
    ],
)
def test_a_start_tries_every_kind_of_tile_that_the_model_asks_for(tmp_path, name, quantization):
    from support.tiny import save_model

    folder = save_model(tmp_path, name)
    model_kinds, tried_kinds = interpreted(kinds_of_model_and_of_start, folder, quantization)
    assert len(model_kinds) > 10
    assert not model_kinds - tried_kinds


def errors_of_w8a8():
    from kvrelay.gpucheck.cases import CASES
    from kvrelay.kernels.cuda.device import Device
    from kvrelay.kernels.cuda.selfcheck import probes_for

    (probe,) = probes_for(CASES["w8a8, static"].program("float16"))
    devices = Device("float16", arch=80), Device("float16", arch=90)
    return [(probe.error(device), probe.tolerance(device)) for device in devices]


def test_w8a8_has_a_wider_tolerance_only_where_the_gpu_multiplies_in_fp8():
    (error_80, tolerance_80), (error_90, tolerance_90) = interpreted(errors_of_w8a8)
    assert error_80 < tolerance_80 < error_90 < tolerance_90

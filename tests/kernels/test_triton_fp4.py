"""FP4 checkpoints on the interpreted Triton back end, from their files to their logits."""

import numpy as np
import pytest
import torch

from kvrelay.graph.weights import Codec
from kvrelay.kernels.cuda.backend import TritonBackend
from kvrelay.kernels.cuda.device import Device
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from support.forward import logits_at, program_for
from support.interpreter import interpreted

pytestmark = [pytest.mark.triton, pytest.mark.slow]

TOKENS = [11, 250, 73]


def last_logits(folder):
    program = program_for(describe_model(folder), "float32", threads=1)
    # On sm_80, FP8 matmuls leave their inputs unrounded, as the oracle does.
    backend = TritonBackend(program, Device("float32", arch=80), max_sequences=1)
    backend.groups = program.layout.groups
    return logits_at(backend, [TOKENS], [[len(TOKENS)]])[0, len(TOKENS)]


def assert_agrees_with_transformers(folder, dequantized, codecs):
    from support.tiny import load_oracle  # not at the top: the other process needs no transformers

    model = describe_model(folder)
    source = open_weights(model)
    matrices = [matrix for node in model.graph.nodes for matrix in node.matrices]
    assert {source.encoding(matrix).codec for matrix in matrices} == codecs
    expected = load_oracle(dequantized)(torch.tensor([TOKENS])).logits[0, -1].numpy()
    np.testing.assert_allclose(interpreted(last_logits, folder), expected, atol=1e-3)


def test_gpt_oss_runs_from_its_fused_mxfp4_experts(tmp_path):
    from support.fused_experts import save_fused

    folders = save_fused(tmp_path, "gpt-oss-mxfp4")
    assert_agrees_with_transformers(*folders, codecs={Codec.DENSE, Codec.MXFP4})


def test_a_mixed_checkpoint_runs_with_nvfp4_in_its_mlp_and_its_lm_head(tmp_path):
    from support.quantize import GROUPED_SIZES, modelopt_fp8, modelopt_nvfp4, quantize_by_module
    from support.tiny import save_model

    sizes = GROUPED_SIZES | {"num_hidden_layers": 1, "vocab_size": 304}
    plain = save_model(tmp_path / "plain", "qwen2-some-windows", **sizes)
    layer = "model.layers.0"
    fp4_modules = ["lm_head", *(f"{layer}.mlp.{name}_proj" for name in ("gate", "up", "down"))]
    fp8_module = f"{layer}.self_attn.q_proj"
    packers = dict.fromkeys(fp4_modules, modelopt_nvfp4) | {fp8_module: modelopt_fp8}
    schemes = {module: {"quant_algo": "NVFP4", "group_size": 16} for module in fp4_modules}
    config = {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": schemes | {fp8_module: {"quant_algo": "FP8"}},
    }
    folders = quantize_by_module(plain, tmp_path, config, packers.get)
    assert_agrees_with_transformers(*folders, codecs={Codec.DENSE, Codec.FP8, Codec.NVFP4})

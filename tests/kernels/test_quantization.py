"""Quantized weights and an FP8 KV cache, against the libraries that define each format."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from kvrelay.errors import StartError
from kvrelay.graph.floats import FP8_LEVELS, to_bfloat16, to_fp8, widen
from kvrelay.graph.weights import DENSE
from kvrelay.kernels.choice import REFERENCE
from kvrelay.kernels.cpu.sizes import weight_bytes
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.models.shard import Shard
from support.forward import NATIVE_HERE, logits_at, open_model
from support.quantize import (
    FORMATS,
    GROUPED_SIZES,
    bitsandbytes,
    load_tensors,
    quantize,
    save_tensors,
)
from support.shapes import FP8_BY_ROW, INT4_BY_32, compressed, save_shape
from support.tiny import edit_json, load_oracle, random_ids, save_model

TOKENS = random_ids(150, 0)
# The steps that end at these tokens have one, two, a few and many rows.
STEP_ENDS = [1, 3, 8, 149, 150]
TOKEN_BY_TOKEN = range(1, len(TOKENS) + 1)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """A tiny model with a dense layer and a layer of experts."""
    sizes = GROUPED_SIZES | {"moe_intermediate_size": 64, "num_hidden_layers": 2}
    return save_model(tmp_path_factory.mktemp("plain"), "qwen3-moe", mlp_only_layers=[0], **sizes)


def our_logits(folder, kernels, dtype, step_ends=STEP_ENDS, **options):
    results = logits_at(open_model(folder, kernels, dtype, **options), [TOKENS], [step_ends])
    return np.stack([results[0, end] for end in STEP_ENDS])


def expected_logits(folder):
    return load_oracle(folder)(torch.tensor([TOKENS])).logits[0].numpy()[np.array(STEP_ENDS) - 1]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_gives_its_librarys_values_and_stays_quantized(plain, tmp_path, name):
    folder, dequantized = quantize(plain, tmp_path, name)
    model = describe_model(folder)
    values = load_tensors(dequantized)
    weights = open_weights(model)
    matrices = [weight for node in model.graph.nodes for weight in node.matrices]
    for matrix in matrices:
        is_quantized = weights.encoding(matrix) != DENSE
        assert is_quantized == ("_proj" in matrix.name)
    for shard in (Shard(), Shard(1, 2), Shard(4, 6)):
        for weight in model.on_rank(shard).graph.weights:
            expected = values[weight.name].numpy()[..., weight.columns or slice(None)]
            rows = np.concatenate(weight.rows) if weight.rows else slice(None)
            np.testing.assert_allclose(weights.floats(weight), expected[rows], rtol=1e-5, atol=1e-8)

    exact = expected_logits(dequantized)
    for kernels in [*NATIVE_HERE, REFERENCE]:
        np.testing.assert_allclose(our_logits(folder, kernels, "float32"), exact, atol=1e-3)
    for kernels in NATIVE_HERE:
        chunked = our_logits(folder, kernels, "bfloat16")
        assert np.median(np.abs(chunked - exact)) < 0.03
        stepwise = our_logits(folder, kernels, "bfloat16", TOKEN_BY_TOKEN, threads=1)
        assert chunked.tobytes() == stepwise.tobytes()
    held = open_model(folder, NATIVE_HERE[0], "bfloat16").weight_bytes
    assert held == pytest.approx(weight_bytes(model.graph, weights.encoding, "bfloat16"), rel=0.02)
    assert held < 0.7 * open_model(dequantized, NATIVE_HERE[0], "bfloat16").weight_bytes


@pytest.mark.parametrize(
    ("variant", "sizes"),
    [
        ("qwen3-next", {"shared_expert_intermediate_size": 64, "linear_value_head_dim": 16}),
        ("deepseek-v3", {"kv_lora_rank": 32, "q_lora_rank": 64, "v_head_dim": 12, "head_dim": 8}),
    ],
)
def test_a_checkpoint_with_plain_layers_that_its_config_calls_quantized_loads(
    tmp_path, variant, sizes
):
    plain = save_model(
        tmp_path / "plain", variant, **GROUPED_SIZES | {"moe_intermediate_size": 32} | sizes
    )

    def keep(module):
        return "shared_expert.down" in module or "experts.3.up" in module or "k_proj" in module

    folder, dequantized = quantize(plain, tmp_path, "w4a16-asymmetric", keep)
    logits = our_logits(folder, NATIVE_HERE[0], "float32")
    np.testing.assert_allclose(logits, expected_logits(dequantized), atol=1e-3)


def test_number_formats_round_as_torchs_do():
    values = torch.randn(100_000, generator=torch.Generator().manual_seed(0))
    values *= 2.0 ** torch.arange(-12, 8).repeat(5000)
    values = torch.cat([values, values.bfloat16().float(), torch.arange(-2048, 2048) / 1024])
    assert np.array_equal(widen(to_bfloat16(values.numpy())), values.bfloat16().float())
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn)
    assert np.array_equal(to_fp8(values.numpy()), expected.view(torch.uint8))
    assert np.array_equal(FP8_LEVELS[to_fp8(values.numpy())], expected.float())


def _int8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scale).round() * scale


def _fp8(weight):
    scale = weight.abs().amax(1, keepdim=True) / 448
    return (weight / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def _nf4(weight):
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % 64))
    codes, state = bitsandbytes.functional.quantize_4bit(padded, blocksize=64, quant_type="nf4")
    return bitsandbytes.functional.dequantize_4bit(codes, state)[:, : weight.shape[1]]


@pytest.mark.parametrize(
    ("method", "rounded"), [("int8", _int8), ("fp8", _fp8), ("bitsandbytes", _nf4)]
)
def test_a_plain_checkpoint_is_quantized_while_loading(tmp_path, method, rounded):
    folder = save_model(tmp_path / "plain", "llama-biased-tied", intermediate_size=301)
    values = {
        name: rounded(tensor) if name.endswith("_proj.weight") else tensor
        for name, tensor in load_tensors(folder).items()
    }
    exact = expected_logits(save_tensors(tmp_path / "rounded", values, folder))
    assert np.abs(exact - expected_logits(folder)).max() > 0.02
    for kernels in NATIVE_HERE:
        logits = our_logits(folder, kernels, "float32", quantization=method)
        np.testing.assert_allclose(logits, exact, atol=1e-3)


@pytest.mark.parametrize("variant", ["qwen3", "deepseek-v3"])
def test_fp8_kv_is_rounded_as_torch_rounds_and_takes_half_the_bytes(tiny, variant):
    expected = our_logits(tiny(variant), REFERENCE, "float32", kv_dtype="fp8")
    cost = np.median(np.abs(expected - our_logits(tiny(variant), REFERENCE, "float32")))
    assert cost > 0.01
    for kernels in NATIVE_HERE:
        logits = our_logits(tiny(variant), kernels, "float32", kv_dtype="fp8")
        assert np.median(np.abs(logits - expected)) < cost / 100
        chunked = our_logits(tiny(variant), kernels, "bfloat16", kv_dtype="fp8")
        assert np.median(np.abs(chunked - expected)) < 2 * cost
        stepwise = our_logits(tiny(variant), kernels, "bfloat16", TOKEN_BY_TOKEN, kv_dtype="fp8")
        assert chunked.tobytes() == stepwise.tobytes()
    small, large = (
        open_model(tiny(variant), NATIVE_HERE[0], "bfloat16", kv_dtype=kind).pools[0].page_bytes
        for kind in ("fp8", "bfloat16")
    )
    assert 2 * small == large


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "quark"}, "'quark'"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'fp4'"),
        (compressed(FP8_BY_ROW | {"num_bits": 4}), "4-bit floats"),
        (compressed(INT4_BY_32) | {"format": "marlin-24"}, "'marlin-24'"),
        (compressed(INT4_BY_32) | {"transform_config": {"config_groups": {"r": {}}}}, "transform"),
    ],
)
def test_an_unsupported_scheme_is_refused_with_what_is_supported(tmp_path, config, message):
    save_shape(tmp_path, "qwen3-0.6b", quantization_config=config)
    with pytest.raises(StartError, match=f"{message}.*Supported: compressed-tensors"):
        describe_model(tmp_path)


def test_a_flag_or_a_config_that_contradicts_the_tensors_is_refused(plain, tmp_path):
    folder, _ = quantize(plain, tmp_path, "w4a16")
    open_weights(describe_model(folder), "compressed-tensors")
    with pytest.raises(StartError, match="already quantized with compressed-tensors"):
        open_weights(describe_model(folder), "int8")
    with pytest.raises(StartError, match="needs a checkpoint that was quantized that way"):
        open_weights(describe_model(plain), "awq")
    for changes, message in (
        ({"group_size": 16}, "weight_scale"),
        ({"num_bits": 8}, "weight_packed"),
        ({"symmetric": False}, "weight_zero_point"),
    ):
        edit_json(folder / "config.json", quantization_config=compressed(INT4_BY_32 | changes))
        with pytest.raises(StartError, match=message):
            open_weights(describe_model(folder))


_MEASURE_LOADING = """
import sys, psutil
from pathlib import Path
from kvrelay.kernels.backend import Program, Settings
from kvrelay.kernels.choice import choose_kernels, open_backend
from kvrelay.models.registry import describe_model
from kvrelay.models.loader.choice import open_weights
model = describe_model(Path(sys.argv[1]))
weights = open_weights(model, *sys.argv[2:])
before = psutil.Process().memory_info().rss
settings = Settings("bfloat16", "bfloat16", (1,), 16, 1, 1)
program = Program(model.graph, model.layout, weights, settings)
backend = open_backend(choose_kernels("auto"), program)
weights.digest_share()
peak = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
print(int(peak) * 1024 - before, backend.weight_bytes, "torch" in sys.modules)
"""


@pytest.mark.slow
@pytest.mark.parametrize("method", [[], ["int8"]])
def test_loading_needs_little_more_memory_than_it_keeps_and_no_torch(real_folder, method):
    command = [sys.executable, "-c", _MEASURE_LOADING, real_folder, *method]
    peak, loaded, has_torch = subprocess.check_output(command, text=True).split()
    largest_tensor = 49152 * 576 * 2
    assert int(loaded) < int(peak) < int(loaded) + largest_tensor
    assert has_torch == "False"

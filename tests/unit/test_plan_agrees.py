"""`plan` says what `serve` would say, and both choose what the checkpoint and the GPUs call for."""

import json
import shutil
import socket

import pytest
import torch

from kvrelay.cli import flags
from kvrelay.errors import StartError
from kvrelay.launch.checks import check
from kvrelay.launch.display import Display
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from kvrelay.preflight.memory.hardware import named_gpus
from kvrelay.preflight.memory.worker import size_worker
from kvrelay.services.runtime import security
from support.quantize import load_tensors, save_tensors
from support.reports import planned
from support.shapes import FP8_BY_ROW, compressed, save_shape
from support.tiny import edit_json


def checked(*words, hardware=None):
    """Does what `serve` does before it starts a process."""
    config = flags.parse(["serve", "--port=0", "--grpc-port=0", *map(str, words)])
    security.check(config)
    return check(config, Display(), hardware)


def refusal(*words):
    with pytest.raises(StartError) as raised:
        checked(*words)
    return str(raised.value)


@pytest.mark.parametrize(
    "words",
    [
        ["--tool-call-parser", "nonsense"],
        ["--reasoning-parser", "nonsense"],
        ["--chat-template", "{% if %}"],
        ["--chat-template", "no-such-file.jinja"],
        ["--generation-config", "no-such-folder"],
        ["--override-generation-config", '{"temperature": -1}'],
        ["--tokenizer", "./no-such-folder"],
        ["--kv-cache-dtype", "float16"],
        ["--api-key", "two words"],
        ["--ssl-certfile", "no-such-file.pem"],
        ["--port", 5, "--grpc-port", 5],
        ["--redis-url", "nonsense"],
        pytest.param(["--kernels", "triton-interpreter"], marks=pytest.mark.triton),
    ],
    ids=lambda words: words[0],
)
def test_a_flag_that_serve_refuses_is_refused_from_a_config_alone(tiny, tmp_path, words):
    (tmp_path / "config.json").write_bytes((tiny("llama") / "config.json").read_bytes())
    assert refusal(tiny("llama"), *words) in planned(tmp_path, *words)["problems"]


def test_an_unknown_family_and_its_parsers_are_named_together(llama_copy):
    words = [llama_copy, "--tool-call-parser", "new_tools", "--reasoning-parser", "new_thoughts"]
    broken_template = planned(*words, "--chat-template", "{% if %}")["problems"]
    assert len(broken_template) == 3

    edit_json(llama_copy / "config.json", model_type="new", architectures=["NewForCausalLM"])
    problems = planned(*words)["problems"]
    names = ("NewForCausalLM", "new_tools", "new_thoughts")
    assert all(name in problem for name, problem in zip(names, problems, strict=True))
    assert refusal(*words) == "\n".join(problems)


def test_a_checkpoint_without_a_tokenizer_takes_another(tiny, llama_copy):
    (llama_copy / "tokenizer.json").unlink()
    words = [llama_copy, "--tokenizer", tiny("llama"), "--tokenizer-revision", "v2"]
    assert checked(*words).facts["Tokenizer"] == str(tiny("llama"))
    report = planned(*words)
    assert report["fits"]
    assert "--tokenizer-revision has no effect: the tokenizer is a folder." in report["notes"]


def test_a_cache_of_the_models_own_type_is_the_default_one(tiny):
    assert (
        planned(tiny("llama"), "--kv-cache-dtype", "bfloat16")["kv_bytes_per_token"]
        == (planned(tiny("llama"))["kv_bytes_per_token"])
    )


def test_workers_are_told_the_given_length_apart_from_the_one_that_fits(tiny):
    for given, words in ((None, []), (256, ["--max-model-len", 256])):
        options = checked(tiny("llama"), "--kv-cache-tokens", 64, *words).options_for("decode")
        assert (options.max_model_len, options.fitted_context) == (given, 64)


@pytest.mark.parametrize(
    ("flag", "pools_are_equal"), [("--kv-cache-tokens=8192", True), ("--max-num-seqs=4", False)]
)
def test_a_worker_gets_the_windowed_pool_that_serve_planned(tiny, flag, pools_are_equal):
    served = checked(tiny("gemma4-small"), flag)
    model = describe_model(tiny("gemma4-small"))
    size = size_worker(model, served.options_for("decode"), open_weights(model))
    assert size.pages == served.plan.sizes["decode"].pages
    assert (len(set(size.pages)) == 1) == pools_are_equal


def test_a_taken_port_and_a_missing_tokenizer_are_problems(llama_copy):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [llama_copy, "--grpc-port", taken.getsockname()[1]]
        assert planned(*words)["problems"] == [refusal(*words)]
    (llama_copy / "tokenizer.json").unlink()
    assert planned(llama_copy)["problems"] == [refusal(llama_copy)]
    for path in llama_copy.glob("*.safetensors*"):
        path.unlink()
    report = planned(llama_copy)
    assert report["fits"] and not report["tokenizer_checked"]


def test_an_unknown_scheme_that_only_hf_quant_config_names_is_refused(tmp_path):
    folder = save_shape(tmp_path, "qwen3-0.6b")
    scheme = {"quant_algo": "INT3", "kv_cache_quant_algo": "FP8", "group_size": 16}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    assert "hf_quant_config.json cannot be served: quant_algo is 'INT3'" in refusal(folder)
    assert planned(folder, "--gpus", "8xH200")["problems"] == [refusal(folder)]


def test_kv_scales_matter_only_to_an_fp8_cache(tiny, tmp_path):
    tensors = load_tensors(tiny("llama")) | {"model.layers.2.self_attn.v_scale": torch.tensor(-1.0)}
    folder = save_tensors(tmp_path / "model", tensors, tiny("llama"))
    words = [folder, "--kv-cache-dtype", "fp8"]
    assert planned(folder)["fits"]
    assert "layers.2.self_attn.v_scale is not a positive number" in refusal(*words)
    assert planned(*words)["problems"] == [refusal(*words)]
    for_int8 = compressed(FP8_BY_ROW) | {"kv_cache_scheme": {"type": "int", "num_bits": 8}}
    edit_json(folder / "config.json", quantization_config=for_int8)
    assert "KV scales are for int8" in planned(*words)["problems"][0]


@pytest.mark.parametrize(
    ("saved", "words", "dtype"),
    [
        ({"torch_dtype": "float16"}, ["--gpus", "H100"], "float16"),
        ({"dtype": "float16"}, ["--gpus", "H100", "--dtype", "bfloat16"], "bfloat16"),
        ({"dtype": "float16"}, ["--device", "cpu"], "bfloat16"),
        ({"dtype": "float32"}, ["--gpus", "H100"], "bfloat16"),
        ({"dtype": "bfloat16"}, ["--gpus", "H100"], "bfloat16"),
    ],
)
def test_auto_keeps_a_checkpoints_float16_on_a_gpu(tmp_path, saved, words, dtype):
    assert planned(save_shape(tmp_path, "qwen3-0.6b", **saved), *words)["dtype"] == dtype


def test_experts_that_vllm_shards_across_copies_get_the_equivalent_flags(tmp_path):
    words = [save_shape(tmp_path, "llama-4-scout"), "-dp", 4, "-ep", "--gpus", "4xH100"]
    report = planned(*words)
    assert not report["fits"]
    equivalent = "--tensor-parallel-size 4 --data-parallel-size 1"
    assert any(equivalent in note for note in report["notes"])
    assert planned(*words, *equivalent.split())["fits"]
    assert not any(equivalent in note for note in planned(*words, "--gpus", "4xL4")["notes"])


def test_plan_tells_the_windowed_layers_kv_from_the_rest(tiny):
    folder = tiny("gemma3")
    layer_types = json.loads((folder / "config.json").read_text())["layer_types"]
    report = planned(folder)
    bytes_per_layer = report["kv_bytes_per_token"] // len(layer_types)
    windowed_layers = layer_types.count("sliding_attention")
    assert report["windowed_kv_bytes_per_token"] == windowed_layers * bytes_per_layer > 0


def test_a_pool_that_is_sized_in_bytes_reaches_the_workers_and_is_named_as_the_limit(tiny):
    size = 64 * planned(tiny("llama"))["kv_bytes_per_token"] + 8192
    words = [tiny("llama"), "--kv-cache-memory-bytes", size]
    report = planned(*words)
    pool = report["workers"]["decode"]
    assert size // 2 < pool["kv_bytes"] <= size
    assert any(note.startswith("--kv-cache-memory-bytes limits the") for note in report["notes"])
    assert checked(*words).options_for("decode").kv_cache_tokens == pool["kv_cache_tokens"]


def test_gemma_never_runs_in_float16(tiny, tmp_path):
    folder = shutil.copytree(tiny("gemma3"), tmp_path / "model")
    edit_json(folder / "config.json", dtype="float16")
    on_gpu = checked(folder, "--prefill-workers", 0, hardware=named_gpus("H100"))
    assert on_gpu.options_for("decode").dtype == "bfloat16"
    (problem,) = planned(folder, "--gpus", "H100", "--dtype", "half")["problems"]
    assert problem == "--dtype half: this model's activations overflow float16. Use bfloat16."


def test_workers_are_given_the_tensors_float16_where_the_config_is_silent(tiny, tmp_path):
    halves = {name: tensor.half() for name, tensor in load_tensors(tiny("llama")).items()}
    folder = save_tensors(tmp_path / "model", halves, tiny("llama"))
    edit_json(folder / "config.json", dtype=...)
    on_gpu = checked(folder, "--prefill-workers", 0, hardware=named_gpus("H100"))
    assert on_gpu.options_for("decode").dtype == "float16"


@pytest.mark.parametrize(
    ("words", "prefills", "decodes", "shared"),
    [
        (["1xH100"], 0, 1, False),
        (["2xH100"], 1, 1, False),
        (["1xH100", "--decode-workers", 1], 0, 1, False),
        (["2xH100", "--decode-workers", 2], 0, 2, False),
        (["3xH100", "--decode-workers", 2], 1, 2, False),
        (["3xH100", "-tp", 2], 0, 1, False),
        (["2xH100", "-dp", 2], 0, 2, False),
        (["1xH100", "--prefill-workers", 1], 1, 1, True),
        (["1xH100", "--decode-workers", 2], 0, 2, True),
    ],
)
def test_workers_share_a_gpu_only_when_asked_to(tmp_path, words, prefills, decodes, shared):
    report = planned(save_shape(tmp_path, "qwen3-0.6b"), "--gpus", *words)
    counts = {role: worker["count"] for role, worker in report["workers"].items()}
    notes = " ".join(report["notes"])
    assert report["fits"]
    assert (counts.get("prefill", 0), counts["decode"]) == (prefills, decodes)
    assert ("2 workers share a GPU" in notes) == shared
    assert ("no GPU left for a prefill worker, so serving is colocated" in notes) == (not prefills)


def test_an_unusable_temp_folder_is_a_problem_only_for_this_host(tiny, tmp_path, monkeypatch):
    folder = tiny("llama")
    monkeypatch.setattr("tempfile.tempdir", None)
    monkeypatch.setattr("tempfile._candidate_tempdir_list", lambda: [str(tmp_path / "gone")])
    assert "set TMPDIR" in planned(folder)["problems"][0]
    assert planned(folder, "--gpus", "H100")["fits"]

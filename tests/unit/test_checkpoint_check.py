"""What is wrong with a model's files is told before any weight is read."""

import os
import shutil

import pytest
import torch
from tokenizers import Tokenizer

from kvrelay.errors import StartError
from kvrelay.models.files import INDEX, fetch_settings
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from support.hub import mock_hub
from support.processes import KVRELAY, Process, run_kvrelay
from support.quantize import FORMATS, GROUPED_SIZES, load_tensors, quantize, save_tensors
from support.reports import planned
from support.shapes import INT4_BY_32, compressed
from support.tiny import edit_json, save_model

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 123456\n"


def refusal(folder):
    with pytest.raises(StartError) as raised:
        open_weights(describe_model(fetch_settings(str(folder))))
    assert len(str(raised.value).splitlines()) <= 10
    return str(raised.value)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    root = tmp_path_factory.mktemp("packed")
    return quantize(save_model(root / "plain", "llama", **GROUPED_SIZES), root, "w4a16")[0]


def test_faults_are_grouped_by_pattern_and_plan_lists_them_all(tiny, tmp_path):
    tensors = load_tensors(plain := tiny("qwen3-moe"))
    tensors = {k: v for k, v in tensors.items() if ".experts." not in k or "down_proj" not in k}
    tensors |= {f"model.layers.{n}.self_attn.o_proj.weight": torch.zeros(3, 4) for n in range(3)}
    tensors |= {f"model.layers.1.extra_{name}.weight": torch.zeros(1) for name in "abcdefg"}
    folder = save_tensors(tmp_path / "model", tensors, plain)
    lines = [line.strip() for line in refusal(folder).splitlines()]
    assert lines[1:4] == [
        "model.layers.*.self_attn.o_proj.weight has shape [3, 4], not [72, 144] "
        "(3 tensors in layers 0-2)",
        "model.layers.*.mlp.experts.*.down_proj.weight is missing (20 tensors in layers 0, 2)",
        "model.layers.1.extra_a.weight is in the checkpoint, but not in the model",
    ]
    assert lines[-2] == "and 2 more, which `kvrelay plan` lists"
    assert "extra_g" in "".join(planned(folder)["problems"])


def test_every_bad_shard_is_named_at_once(tmp_path):
    folder = save_model(tmp_path, "llama", num_hidden_layers=12)
    shards = sorted(folder.glob("*.safetensors"))
    size = shards[0].stat().st_size
    os.truncate(shards[0], 5000)
    shards[1].unlink()
    shards[2].write_text(POINTER)
    shards[3].write_text("<html>Access denied</html>")
    shards[4].unlink()
    for _ in ("with the index", "and by their names alone"):
        said = refusal(folder)
        assert f"5 of the {len(shards)} weight" in said
        assert f"{shards[0].name} is truncated: it has 5,000 bytes of {size:,}" in said
        assert f"{shards[1].name} is missing. So is 1 more: {shards[4].name}" in said
        assert f"{shards[2].name} is a Git LFS pointer" in said and "git lfs pull" in said
        assert f"{shards[3].name} is damaged" in said
        (folder / INDEX).unlink(missing_ok=True)


def test_a_pointer_for_a_tokenizer_and_weights_in_another_format_are_named(llama_copy):
    (llama_copy / "tokenizer.json").write_text(POINTER)
    for path in llama_copy.glob("*.safetensors*"):
        path.unlink()
    (llama_copy / "pytorch_model.bin").touch()
    said = " ".join(planned(llama_copy)["problems"])
    assert "tokenizer.json is a Git LFS pointer" in said
    assert "pytorch_model.bin has to be converted" in said


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (..., "with compressed-tensors (weight_packed), but quantization_config is absent"),
        (FORMATS["awq"][0], "but quantization_config says awq"),
        (compressed(INT4_BY_32 | {"group_size": 16}), "group size of 16, and the tensors disagree"),
        (compressed(INT4_BY_32 | {"num_bits": 8}), "with 8 bits"),
    ],
)
def test_a_quantization_config_that_disagrees_is_blamed(packed, tmp_path, config, cause):
    folder = shutil.copytree(packed, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=config)
    assert cause in refusal(folder)


def test_plain_tensors_under_a_quantized_config_are_sized_as_they_are(tiny, llama_copy):
    edit_json(llama_copy / "config.json", quantization_config=compressed(INT4_BY_32))
    report = planned(llama_copy)
    assert report["weight_bytes_per_gpu"] == planned(tiny("llama"))["weight_bytes_per_gpu"]
    assert "no tensor is quantized" in report["notes"][-1]


def test_a_tokenizer_may_exceed_the_embedding_only_by_its_padding(llama_copy):
    tokenizer = Tokenizer.from_file(path := str(llama_copy / "tokenizer.json"))
    tokenizer.add_tokens([f"<{n}>" for n in range(258, 301)])
    tokenizer.save(path)
    assert "301 tokens, but the embedding has only 300" in planned(llama_copy)["problems"][0]
    edit_json(llama_copy / "tokenizer_config.json", pad_token="<300>")
    assert planned(llama_copy)["fits"]


def test_a_wrong_folder_is_answered_with_the_right_one(tiny, tmp_path):
    snapshot = shutil.copytree(tiny("llama"), tmp_path / "models--a--b/snapshots/abc")
    (snapshot / "original").mkdir()
    for wrong in (*snapshot.parents[:3], snapshot / "original"):
        assert refusal(wrong).endswith(f"Give the folder that has one: {snapshot}")
    assert f"Did you mean {snapshot}?" in refusal(snapshot.with_name("abd"))
    (snapshot / "config.json").unlink()
    (snapshot / "config.json").symlink_to("../../blobs/0123")
    assert "needs the blobs two levels above" in refusal(snapshot)


@pytest.fixture
def hub(tiny, monkeypatch, tmp_path):
    """Gives the files that were asked for."""
    with mock_hub({"a" * 40: tiny("llama")}, {"main": "a" * 40}, monkeypatch, tmp_path) as asked:
        yield asked


def test_plan_fetches_no_weights_and_the_download_dir_holds_all(hub, tmp_path):
    words = ["team/open", "--download-dir", tmp_path / "mine", "--kv-cache-tokens", 64]
    assert "sized from config.json" in run_kvrelay("plan", *words).stdout
    assert "config.json" in hub and not any(name.endswith(".safetensors") for name in hub)
    with Process([*KVRELAY, "decode", "--colocated", *words]) as worker:
        assert worker.address
    assert "sized from the tensors' headers" in run_kvrelay("plan", *words).stdout
    assert not list(tmp_path.glob("default/hub/models--*"))


def test_a_gated_or_mistyped_hub_name_is_told_apart(hub, tmp_path):
    assert "team/gated is gated" in run_kvrelay("plan", "team/gated").stderr
    (tmp_path / "default/hub/models--team--open/snapshots").mkdir(parents=True)
    said = run_kvrelay("plan", "team/opne").stderr
    assert "nor a model on the hub. Did you mean team/open?" in said

"""What is wrong with a model's files is reported before any weight is read."""

import os
import shutil

import pytest
import torch
from tokenizers import Tokenizer

from kvrelay.errors import StartError
from kvrelay.models.files import INDEX, fetch_settings
from kvrelay.models.loader.choice import open_weights
from kvrelay.models.registry import describe_model
from support.quantize import FORMATS, GROUPED_SIZES, load_tensors, quantize, save_tensors
from support.reports import planned
from support.shapes import INT4_BY_32, compressed
from support.tiny import edit_json, save_model

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 1234\n"


def refusal(folder):
    """Returns the message with which a start from this folder fails."""
    with pytest.raises(StartError) as raised:
        open_weights(describe_model(fetch_settings(str(folder))))
    assert len(str(raised.value).splitlines()) <= 10
    return str(raised.value)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    root = tmp_path_factory.mktemp("quantized")
    return quantize(save_model(root / "plain", "llama", **GROUPED_SIZES), root, "w4a16")[0]


def test_mismatches_are_grouped_by_pattern_and_plan_lists_them_all(tiny, tmp_path):
    plain = tiny("qwen3-moe")
    tensors = {
        name: tensor
        for name, tensor in load_tensors(plain).items()
        if not (".experts." in name and "down_proj" in name)
    }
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


def test_every_bad_weight_file_is_named_at_once(tmp_path):
    folder = save_model(tmp_path, "llama", num_hidden_layers=12)
    files = sorted(folder.glob("*.safetensors"))
    size = files[0].stat().st_size
    os.truncate(files[0], 5000)
    files[1].unlink()
    files[2].write_text(LFS_POINTER)
    files[3].write_text("<html>Access denied</html>")
    files[4].unlink()
    for _ in ("with the index", "and by their names alone"):
        message = refusal(folder)
        assert f"5 of the {len(files)} weight" in message
        assert f"{files[0].name} is truncated: it has 5,000 bytes of {size:,}" in message
        assert f"{files[1].name} is missing. So is 1 more: {files[4].name}" in message
        assert f"{files[2].name} is a Git LFS pointer" in message and "git lfs pull" in message
        assert f"{files[3].name} is damaged" in message
        (folder / INDEX).unlink(missing_ok=True)


def test_an_lfs_pointer_for_a_tokenizer_and_weights_in_another_format_are_named(llama_copy):
    (llama_copy / "tokenizer.json").write_text(LFS_POINTER)
    for path in llama_copy.glob("*.safetensors*"):
        path.unlink()
    (llama_copy / "pytorch_model.bin").touch()
    message = " ".join(planned(llama_copy)["problems"])
    assert "tokenizer.json is a Git LFS pointer" in message
    assert "pytorch_model.bin has to be converted" in message


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (..., "with compressed-tensors (weight_packed), but quantization_config is absent"),
        (FORMATS["awq"][0], "but quantization_config says awq"),
        (compressed(INT4_BY_32 | {"group_size": 16}), "group size of 16, and the tensors disagree"),
        (compressed(INT4_BY_32 | {"num_bits": 8}), "with 8 bits"),
    ],
)
def test_a_quantization_config_that_disagrees_is_blamed(quantized, tmp_path, config, cause):
    folder = shutil.copytree(quantized, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=config)
    assert cause in refusal(folder)


def test_plain_tensors_under_a_quantized_config_are_sized_as_they_are(tiny, llama_copy):
    edit_json(llama_copy / "config.json", quantization_config=compressed(INT4_BY_32))
    report = planned(llama_copy)
    assert report["weight_bytes_per_gpu"] == planned(tiny("llama"))["weight_bytes_per_gpu"]
    assert "no tensor is quantized" in report["notes"][-1]


def test_a_tokenizer_may_exceed_the_embedding_only_by_its_padding(llama_copy):
    path = str(llama_copy / "tokenizer.json")
    tokenizer = Tokenizer.from_file(path)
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

"""What the commands fetch from a model hub, and what they say when it has no such model."""

import shutil

import pytest

from kvrelay.errors import StartError
from kvrelay.models.files import INDEX, fetch_settings, weight_file_names
from support.hub import mock_hub
from support.launcher import forked_into, run_forked
from support.processes import KVRELAY, Process
from support.quantize import load_tensors, save_tensors


@pytest.fixture
def hub(tiny, monkeypatch, tmp_path):
    """Serves a tiny model as team/open, and yields the names of the files asked for."""
    with mock_hub({"a" * 40: tiny("llama")}, {"main": "a" * 40}, monkeypatch, tmp_path) as asked:
        yield asked


def test_plan_fetches_no_weights_and_the_download_dir_holds_all(hub, tmp_path):
    args = ["team/open", "--download-dir", tmp_path / "mine", "--kv-cache-tokens", 64]
    assert "sized from config.json" in run_forked("plan", *args).stdout
    assert "config.json" in hub and not any(name.endswith(".safetensors") for name in hub)
    with Process([*KVRELAY, "decode", "--colocated", *args], launch=forked_into()) as worker:
        assert worker.address
    assert "sized from the tensors' headers" in run_forked("plan", *args).stdout
    assert not list(tmp_path.glob("default/hub/models--*"))


def test_a_publishers_other_copies_of_the_weights_are_neither_fetched_nor_read(
    tiny, monkeypatch, tmp_path
):
    published = save_tensors(tmp_path / "published", load_tensors(tiny("llama")), tiny("llama"))
    needed = {path.name for path in published.iterdir()}
    assert "model.safetensors" in needed and INDEX not in needed
    unneeded = [
        "consolidated.safetensors",
        "consolidated.safetensors.index.json",
        "metal/model.bin",
    ]
    unneeded += ["original/config.json", "original/model.safetensors", f"original/{INDEX}"]
    small_files = ["tekken.json", "chat_template.json", "processor_config.json"]
    for name in unneeded + small_files:
        (published / name).parent.mkdir(exist_ok=True)
        (published / name).write_text("{}")

    commit = "a" * 40
    # Another server has left its choice of the weights in the cache.
    snapshot = tmp_path / f"default/hub/models--team--open/snapshots/{commit}"
    snapshot.mkdir(parents=True)
    shutil.copy(published / "consolidated.safetensors", snapshot)
    with mock_hub({commit: published}, {"main": commit}, monkeypatch, tmp_path) as asked:
        command = [*KVRELAY, "decode", "team/open", "--colocated", "--kv-cache-tokens", 64]
        with Process(command, launch=forked_into()) as worker:
            assert worker.address
    assert set(asked) == needed | set(small_files)


def test_a_model_in_mistrals_own_format_alone_is_told_so(tmp_path):
    for name in ("params.json", "tekken.json", "consolidated.safetensors"):
        (tmp_path / name).write_text("{}")
    with pytest.raises(StartError, match="only in Mistral's own format"):
        fetch_settings(str(tmp_path))
    with pytest.raises(StartError, match="only in Mistral's own format"):
        weight_file_names(tmp_path)


def test_a_gated_or_mistyped_hub_name_is_told_apart(hub, tmp_path):
    assert "team/gated is gated" in run_forked("plan", "team/gated").stderr
    (tmp_path / "default/hub/models--team--open/snapshots").mkdir(parents=True)
    message = run_forked("plan", "team/opne").stderr
    assert "nor a model on the hub. Did you mean team/open?" in message

"""What the commands fetch from a model hub, and what they say when it has no such model."""

import pytest

from support.hub import mock_hub
from support.launcher import forked_into, run_forked
from support.processes import KVRELAY, Process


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


def test_a_gated_or_mistyped_hub_name_is_told_apart(hub, tmp_path):
    assert "team/gated is gated" in run_forked("plan", "team/gated").stderr
    (tmp_path / "default/hub/models--team--open/snapshots").mkdir(parents=True)
    message = run_forked("plan", "team/opne").stderr
    assert "nor a model on the hub. Did you mean team/open?" in message

"""--revision, against a hub on loopback whose branches move."""

import json
import os
import re
import signal

import psutil
import pytest
import torch

from support.hub import mock_hub
from support.launcher import forked_into, run_forked
from support.processes import KVRELAY, Process, Served
from support.reports import planned
from support.tiny import byte_tokenizer, load_oracle, random_ids

OLD = "a" * 40
NEW = "b" * 40


@pytest.fixture
def refs(tiny, monkeypatch, tmp_path):
    refs = {"main": NEW, "stable": OLD}
    with mock_hub({OLD: tiny("llama"), NEW: tiny("qwen2")}, refs, monkeypatch, tmp_path):
        yield refs


def test_serve_keeps_its_workers_on_one_commit_while_the_branch_moves(refs, tiny, tmp_path):
    prompt = random_ids(9, 0)
    expected = load_oracle(tiny("llama"))(torch.tensor([prompt])).logits[0, -1].log_softmax(0).max()
    flags = ["--prefill-workers", 0, "--dtype", "float32", "--kv-cache-tokens", 64]
    with Served("team/open", "--revision", "stable", *flags, launch=forked_into()) as cluster:
        assert OLD in cluster.process.output
        refs["stable"] = NEW
        pid = cluster.worker("decode")["pid"]
        given = re.findall(r"revision\W+(\w+)", " ".join(psutil.Process(pid).cmdline()))
        os.kill(pid, signal.SIGKILL)
        reply = cluster.generate(prompt, max_tokens=1)
        assert reply.sampled_logprobs == pytest.approx([float(expected)], abs=1e-3)

    # On Ray, a worker gets the hub's name with that revision, and its node has a cache of its own.
    assert given == [OLD]
    node = ["--download-dir", tmp_path / "node", "--kv-cache-tokens", 64]
    with Process(
        [*KVRELAY, "decode", "team/open", "--colocated", f"--revision={OLD}", *node],
        launch=forked_into(),
    ) as worker:
        assert worker.address
    assert [path.name for path in tmp_path.glob("node/*/snapshots/*")] == [OLD]


def test_another_tokenizer_brings_its_tokens_and_template_at_one_commit(
    tiny, monkeypatch, tmp_path
):
    other = tmp_path / "tokenizer"
    other.mkdir()
    tokenizer = byte_tokenizer()
    saved = json.loads(tokenizer.to_str())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(saved))
    (other / "chat_template.jinja").write_text("a{{ messages[0].content }}")
    (other / "model.safetensors").write_text("These weights are not wanted.")

    flags = ["--tokenizer", "team/open", "--tokenizer-revision", "stable", "--kv-cache-tokens", 64]
    chat = {"messages": [{"role": "user", "content": "bc"}]}
    refs = {"main": NEW, "stable": OLD}
    with (
        mock_hub({OLD: other, NEW: tiny("qwen2")}, refs, monkeypatch, tmp_path) as asked,
        Served(tiny("llama"), *flags, "--prefill-workers", 0, launch=forked_into()) as cluster,
    ):
        assert f"team/open at {OLD}" in cluster.process.output
        reply = cluster.http.post("/tokenize", json=chat).json()
        assert reply["tokens"] == tokenizer.encode("bac").ids
        assert reply["max_model_len"] == 64
        assert set(asked) == {"tokenizer.json", "chat_template.jinja"}
        said = run_forked("plan", tiny("llama"), *flags, "--tokenizer-revision", "v9").stdout
        assert "--tokenizer-revision v9: team/open has no branch, tag or commit" in said


def test_plan_names_the_commit_and_a_revision_that_is_not_there(refs, tiny):
    assert json.loads(run_forked("plan", "team/open", "--json").stdout)["commit"] == NEW
    said = run_forked("plan", "team/open", "--revision", "v9").stderr
    assert "--revision v9: team/open has no branch, tag or commit" in said
    notes = planned(tiny("llama"), "--revision", "v9")["notes"]
    assert "--revision has no effect: the model is a folder." in notes

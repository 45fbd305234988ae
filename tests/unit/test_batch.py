"""The flags of `kvrelay run-batch`, how it knows a model, and the memory that its input takes."""

import io
import json
import tracemalloc
from contextlib import closing

import pytest

from kvrelay.batch import lines
from kvrelay.batch.identity import model_identity
from kvrelay.batch.ledger import Ledger
from kvrelay.cli import flags

FILES = ["run-batch", "-i", "in", "-o", "out"]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["m", "--enable-metrics"], "--enable-metrics is not supported"),
        (["m", "--output-tmp-dir", "/tmp"], "set TMPDIR"),
        (["m", "--enable-lora"], "merge the adapter"),
        (["m", "-i", "https://example.com/in"], "a URL is not supported"),
        (["m", "-o", "s3://bucket/out"], "a URL is not supported"),
        (["m", "--url", "0.0.0.0"], "give either a model"),
        (["--model", ""], "name is empty"),
        (["--max-model-len", "9"], "--max-model-len is for a private cluster"),
        (["--enable-lora"], "--enable-lora is for a private cluster"),
        (["--port", "8001"], "takes only --url and --api-key"),
        (["--api-key", "hunter2", "m"], "Name a model before it"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(capsys, words, cause):
    with pytest.raises(SystemExit) as ended:
        flags.parse([*FILES, *words])
    assert ended.value.code == 2
    said = capsys.readouterr().err
    assert cause in said and "hunter2" not in said


def test_a_running_server_is_looked_for_where_chat_looks():
    assert flags.parse(FILES).url == flags.parse(["chat"]).url


def test_a_large_private_cluster_gets_twice_the_requests_that_it_runs():
    assert flags.parse([*FILES, "m"]).inflight_limit == 1024
    large = flags.parse([*FILES, "m", "--max-num-seqs=512", "--decode-workers=2", "-dp=3"])
    assert large.inflight_limit == 2 * 512 * 2 * 3


def test_a_model_is_known_by_its_weights_and_by_the_flags_that_shape_replies(tmp_path):
    def identity(folder_name, weights, *words):
        folder = tmp_path / folder_name
        folder.mkdir(exist_ok=True)
        (folder / "model.safetensors").write_bytes(weights)
        return model_identity(flags.parse([*FILES, str(folder), *words]))

    weights = bytes(1 << 20)
    trained = weights[:900_000] + b"1" * 20_000 + weights[920_000:]
    original = identity("a", weights)
    assert identity("moved", weights, "--max-num-seqs=2") == original
    assert identity("a", trained) != original
    assert identity("a", weights, "--quantization=int8") != original
    (tmp_path / "a/results.json").write_text("{}")
    assert identity("a", weights) == original


@pytest.mark.parametrize("name", ["m/chat_template.jinja", "m/generation_config.json", "given"])
def test_a_model_is_another_once_its_template_or_its_defaults_are_edited(tmp_path, name):
    (tmp_path / "m").mkdir()
    config = flags.parse([*FILES, str(tmp_path / "m"), f"--chat-template={tmp_path}/given"])
    (tmp_path / name).write_text("before")
    original = model_identity(config)
    (tmp_path / name).write_text("edited")
    assert model_identity(config) != original


def request_line(custom_id, prompt):
    fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions"}
    return json.dumps(fields | {"body": {"prompt": prompt}}).encode() + b"\n"


def test_a_line_that_is_too_long_is_skipped_whole(monkeypatch):
    monkeypatch.setattr(lines, "_MAX_LINE_CHARS", 200)
    file = io.BytesIO(request_line("a", "x" * 1000) + request_line("b", "x"))
    too_long, following = lines.read_lines(file)
    assert too_long.code == "line_too_long"
    assert (following.line, following.custom_id) == (2, "b")


def test_the_lines_of_a_batch_are_not_kept_as_objects():
    file = io.BytesIO(b"".join(request_line(f"{index:0200}", "x" * 999) for index in range(5000)))
    tracemalloc.start()
    try:
        with closing(Ledger(lines.read_lines(file))) as ledger:
            assert sum(1 for _ in ledger.lines_without_rows()) == 5000
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 5000 * 100

"""A trace is UTF-8, with or without a byte-order mark."""

import pytest

from kvrelay.bench.traces import Arrival, read_trace
from kvrelay.errors import StartError

AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens,Site\n1970-01-01 00:00:02,374,44,Zürich\n"
MOONCAKE = '{"timestamp": 2000, "input_length": 374, "output_length": 44, "site": "Zürich"}\n'
both_formats = pytest.mark.parametrize("text", [AZURE, MOONCAKE], ids=["azure", "mooncake"])


@both_formats
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_utf8_trace_is_read(tmp_path, text, encoding):
    path = tmp_path / "trace"
    path.write_text(text, encoding=encoding)
    assert read_trace(path) == [Arrival(at_s=2, input_tokens=374, output_tokens=44)]


@both_formats
@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_trace_in_another_encoding_is_refused_with_the_fix(tmp_path, text, encoding):
    path = tmp_path / "trace"
    path.write_text(text, encoding=encoding)
    with pytest.raises(StartError) as refusal:
        read_trace(path)
    assert str(refusal.value) == f"The trace {path} is not UTF-8 text. Save it as UTF-8."

"""How `kvrelay status`, the metrics and the log show an audit's mismatch."""

from unittest.mock import Mock

import httpx
import pytest

from kvrelay.cli import flags
from kvrelay.cli.status import status
from kvrelay.errors import StartError
from kvrelay.proto.v1 import inference_pb2
from kvrelay.services.gateway.app import _to_plain_json
from kvrelay.services.router.workers.audits import Audits
from kvrelay.services.telemetry.exposition import render
from support.metrics import Scrape

MISMATCH = inference_pb2.AuditMismatch(
    request_id="[red]\x1b[2Jmine",
    time="2027-01-01T00:00:00Z",
    served_by=["prefill-1", "decode-1"],
    replayed_by="decode-2",
    difference="token 3",
    wrong_side="replay",
    dropped=["decode-2"],
)
AUDITS = inference_pb2.AuditCounts(
    fraction=0.001, open=4, matched=1500, mismatched=1, skipped=2, recent_mismatches=[MISMATCH]
)


def status_of(cluster, monkeypatch, capsys):
    monkeypatch.setattr(httpx.Client, "get", lambda *_: httpx.Response(200, json=cluster))
    with pytest.raises(StartError, match="No decode worker"):
        status(flags.parse(["status"]))
    return " ".join(capsys.readouterr().out.split())


def test_status_shows_a_mismatch_and_keeps_escapes_from_the_terminal(monkeypatch, capsys):
    shown = status_of(_to_plain_json(inference_pb2.ClusterInfo(audits=AUDITS)), monkeypatch, capsys)
    assert "Audits of 0.1% of replies: 1,500 matched, 1 mismatched, 2 skipped, 4 open" in shown
    assert "AUDIT MISMATCH: 1 reply differed from its replay." in shown
    assert "token 3. The replay was wrong. Caches dropped: decode-2." in shown
    assert r"[red]\x1b[2Jmine" in shown and "\x1b" not in shown


def test_status_reads_a_server_that_has_no_audits(monkeypatch, capsys):
    assert "Audit" not in status_of({"redis": "none", "workers": []}, monkeypatch, capsys)


def test_the_metrics_count_audits_by_result():
    scrape = Scrape(render("router-1", inference_pb2.RequestCounts(), AUDITS, None, None))
    counts = {each.labels["result"]: each.value for each in scrape.series("audits_total")}
    assert counts == {"matched": 1500, "mismatched": 1, "skipped": 2}
    assert scrape.total("audits_open", router="router-1") == 4


def test_a_flood_of_mismatches_gives_few_lines_and_a_count_of_the_rest(caplog):
    audits = Audits(dispatcher=Mock(), fraction=1)
    audits.tick(0)
    for index in range(500):
        audits.suspect(f"request-{index}", Mock(), "they differ")
    audits.tick(61)
    audits.suspect("later", Mock(), "they differ")
    assert len(caplog.messages) == 22
    assert caplog.messages[20].startswith("480 more lines")

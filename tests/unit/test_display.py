"""What a worker reports while it starts, and what `kvrelay serve` shows of that in a log."""

import json
import os

from kvrelay.launch.display import Display
from kvrelay.preflight.environment.fatal_log import REPORT_FD_VARIABLE
from kvrelay.services.runtime.lifecycle import Reporter


class Worker:
    name = "decode-0"


def test_tuning_and_loading_each_show_their_progress(monkeypatch, capsys):
    reading, writing = os.pipe()
    monkeypatch.setenv(REPORT_FD_VARIABLE, str(writing))
    reporter = Reporter()
    for report in (reporter.tuning_progress, reporter.loading_progress):
        for fraction in (0.0, 0.3, 0.6, 0.6, 1.0):
            report(fraction)
    os.close(writing)

    display = Display()
    worker = Worker()
    display.start_progress([worker])
    with os.fdopen(reading) as events:
        for line in events:
            display.on_event(worker, **json.loads(line))

    assert capsys.readouterr().err.splitlines() == [
        "  decode-0: 60% tuned",
        "  decode-0: 100% tuned",
        "  decode-0: 60% loaded",
        "  decode-0: 100% loaded",
    ]

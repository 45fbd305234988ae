"""How children are restarted, and what their logs and exit reports say."""

import os
import re
import signal
import subprocess
import sys

import pytest

from kvrelay.launch.child_logs import ChildLog, LogFolder
from kvrelay.launch.exit_report import exit_report
from kvrelay.launch.supervisor import Supervisor
from kvrelay.preflight.environment.fatal_log import root_cause
from kvrelay.preflight.environment.process_exit import OomWatch


def test_restarts_back_off_and_a_silent_child_is_replaced(tmp_path, caplog):
    def on_event(child, kind, text):
        if supervisor.restarts == 3:
            raise SystemExit

    # It says that it is ready, and nothing more.
    script = """echo '{"kind": "ready", "text": "x:1"}' >&$KVRELAY_REPORT_FD; exec sleep 60"""
    supervisor = Supervisor(LogFolder(tmp_path), on_event)
    supervisor.start("mute", ["bash", "-c", script])
    try:
        with pytest.raises(SystemExit):
            supervisor.keep_alive(patience_s=0.1)
    finally:
        supervisor.stop()
    assert re.findall(r"Restarting mute in (\S+) s", caplog.text) == ["0.1", "0.2", "0.4"]
    assert "silent for 0.1 s" in caplog.text


def test_a_childs_output_does_not_stay_in_memory(tmp_path):
    log = ChildLog(LogFolder(tmp_path), "child.log")
    for _ in range(100):
        os.write(log.fd, b"x" * 100_001)
        log.save()
    assert (tmp_path / "child.log").stat().st_size == 10_000_100
    assert os.fstat(log.fd).st_blocks * 512 <= 2 << 20


def test_a_crash_in_native_code_is_told_by_its_last_output_and_its_caller(tmp_path):
    log = ChildLog(LogFolder(tmp_path), "child.log")
    script = tmp_path / "child.py"
    for words in ("first life", "second life"):
        script.write_text(
            f"import ctypes\nprint('{words}')\ndef step():\n  ctypes.CDLL(None).abort()\nstep()"
        )
        command = [sys.executable, "-u", "-X", "faulthandler", script]
        child = subprocess.Popen(command, stdout=log.fd, stderr=log.fd)
        child.wait()
        assert exit_report("decode-0", child, "", log.take_tail(), log.path).splitlines() == [
            f"decode-0 (pid {child.pid}) was killed by SIGABRT.",
            f"  {words}",
            f"It was in step() in {script}, line 4.",
            f"Its log: {tmp_path}/child.log",
        ]


def test_the_kernels_kill_for_memory_is_told_from_any_other(tmp_path):
    events = tmp_path / "sys/fs/cgroup/memory.events"
    events.parent.mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/\n")
    events.write_text("oom 7\noom_kill 3\noom_group_kill 0\n")
    watch = OomWatch(tmp_path)
    assert "another process sent it" in watch.verdict()
    events.write_text("oom 8\noom_kill 4\noom_group_kill 0\n")
    assert "The kernel killed it for lack of memory" in watch.verdict()
    assert "another process sent it" in watch.verdict()

    child = subprocess.Popen(["sleep", "600"])
    child.send_signal(signal.SIGKILL)
    said = exit_report("decode-0", child, "", "", tmp_path / "no.log")
    assert "killed by SIGKILL" in said and "The kernel killed it" not in said


def test_the_first_error_of_a_chain_comes_first():
    with pytest.raises(RuntimeError) as raised:
        try:
            {}["down_proj.weight"]
        except KeyError as error:
            raise RuntimeError("the engine\nfailed") from ExceptionGroup("tasks", [error])
    expected = "KeyError: 'down_proj.weight' (which led to RuntimeError: the engine failed)"
    assert root_cause(raised.value) == expected


_CTRL_C_DURING_A_FORK = """
import os, signal
from kvrelay.launch.supervisor import StopSignals, Supervisor

supervisor = Supervisor(None, lambda *event: None, StopSignals())
os.register_at_fork(after_in_parent=lambda: signal.raise_signal(signal.SIGINT))
supervisor.start("sleeper", ["sleep", "60"])
supervisor.{wait}
"""


@pytest.mark.parametrize("wait", ["watch(until=lambda: False)", "keep_alive(patience_s=60)"])
def test_a_stop_signal_that_arrives_during_a_fork_is_not_lost(wait):
    script = _CTRL_C_DURING_A_FORK.format(wait=wait)
    assert subprocess.run([sys.executable, "-c", script], timeout=30).returncode == 0

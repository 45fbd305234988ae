"""`kvrelay serve` outlives its temporary folder, and says so when it cannot have one."""

import os
import re
import shutil
import signal
import ssl
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import pytest
import trustme

from support.forks import forked
from support.front import Reply, eventually
from support.namespaces import after_mounting
from support.processes import ANY_PORTS, KVRELAY, Served, is_gone

SMALL = "--kv-cache-tokens=512"


def log_folder(cluster):
    return Path(re.search(r"Logs +(\S+)", cluster.process.output)[1])


def kill_and_await_return(cluster, *services):
    def whole_again():
        with suppress(httpx.HTTPError):
            return len(cluster.ready(None)) == 2 and cluster.cluster()["redis"] == "connected"

    children = psutil.Process(cluster.process.popen.pid).children()
    victims = [child for child in children if {child.name(), *child.cmdline()} & set(services)]
    assert len(victims) == len(services)
    for victim in victims:
        victim.kill()
    eventually(lambda: all(map(is_gone, victims)))
    eventually(whole_again, 120)


def test_every_child_comes_back_after_the_folder_is_removed_or_taken(tiny, tmp_path):
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "pem")
    trust = ssl.create_default_context()
    authority.configure_trust(trust)
    temp = tmp_path / "temp"
    temp.mkdir()
    flags = [SMALL, f"--ssl-certfile={tmp_path / 'pem'}"]
    with Served(tiny("llama"), *flags, env={"TMPDIR": str(temp)}, launch=forked) as cluster:
        cluster.http.close()
        cluster.http = httpx.Client(base_url=cluster.url, verify=trust, timeout=120)
        folder = log_folder(cluster)
        shutil.rmtree(folder)
        # These two need the sockets that the others had in the folder.
        kill_and_await_return(cluster, "decode", "gateway")
        assert folder.stat().st_mode & 0o777 == 0o700
        eventually(lambda: "Ready at" in (folder / "decode-0.log").read_text())

        cluster.process.popen.send_signal(signal.SIGSTOP)
        shutil.rmtree(folder)
        folder.mkdir(mode=0o777)
        cluster.process.popen.send_signal(signal.SIGCONT)
        kill_and_await_return(cluster, "redis-server", "router", "prefill")
        moved = Path(cluster.process.expect(r"They now go to (\S+)\.\n")[1])
        assert moved.stat().st_mode & 0o777 == 0o700
        assert (moved / "router.log").exists()
        assert list(folder.iterdir()) == []
        body = {"prompt": [5] * 100, "max_tokens": 3}
        assert cluster.http.post("/v1/completions", json=body).status_code == 200


def test_a_stream_survives_a_workers_death_on_a_full_disk(tiny, tmp_path):
    command = [*after_mounting(f"mount -t tmpfs -o size=256k none {tmp_path}"), *KVRELAY]
    with Served(tiny("llama"), SMALL, command=command, env={"TMPDIR": str(tmp_path)}) as cluster:
        inside = Path(f"/proc/{cluster.process.popen.pid}/root{log_folder(cluster)}")
        for log in inside.iterdir():
            log.unlink()
        with pytest.raises(OSError, match="No space"):
            (inside / "filler").write_bytes(bytes(1 << 20))
        expected = cluster.generate([5], max_tokens=500)
        stream = cluster.stream([5], max_tokens=500)
        first = next(stream)
        os.kill(cluster.worker("decode")["pid"], signal.SIGSEGV)
        assert Reply.of([first, *stream]) == expected
        cluster.process.expect(r"killed by SIGSEGV(.|\n)*It was in ")
        assert cluster.process.output.count("Logs are lost while") == 1


@pytest.mark.parametrize(
    ("options", "cause"), [("ro", "Read-only file system"), ("nr_inodes=1", "No space left")]
)
def test_a_start_with_nowhere_to_write_names_tmpdir(tiny, tmp_path, options, cause):
    # Python would try the usual folders next, and this test's own files are in one of them.
    only_tmpdir = "import os, tempfile; from kvrelay.cli.main import main; "
    only_tmpdir += "tempfile._candidate_tempdir_list = lambda: [os.environ['TMPDIR']]; main()"
    mounted = after_mounting(f"mount -t tmpfs -o {options} none {tmp_path}")
    done = subprocess.run(
        [*mounted, KVRELAY[0], "-c", only_tmpdir, "serve", tiny("llama"), *ANY_PORTS],
        env=os.environ | {"TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert str(tmp_path) in line and cause in line and "set TMPDIR" in line

"""`kvrelay run-batch` as a real process: on real clusters, and on a server that can misbehave."""

import json
import os
import pty
import resource
import signal
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest

from support.front import eventually
from support.launcher import forked_into, run_forked
from support.processes import KVRELAY, Process, free_port, is_gone


class EchoServer(ThreadingHTTPServer):
    """Answers each completion with its prompt. A test sets `decide` to do something else."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _EchoHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.model = "m"
        self.is_ready = True
        self.prompts = []
        self.paths = set()
        self.released = threading.Event()
        # It returns a status, or None to drop the connection.
        self.decide = lambda prompt: 200

    def hold(self, *prompts):
        """Answers these prompts only once `released` is set."""

        def decide(prompt):
            if prompt in prompts:
                self.released.wait()
            return 200

        self.decide = decide


class _EchoHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.add(self.path)
        is_away = self.path == "/ready" and not self.server.is_ready
        self._answer(503 if is_away else 200, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["content-length"])))["prompt"]
        self.server.paths.add(self.path)
        self.server.prompts.append(prompt)
        status = self.server.decide(prompt)
        if status:
            body = {"text": prompt} if status == 200 else {"error": {"message": f"No {prompt}."}}
            self._answer(status, body)

    def _answer(self, status, body):
        with suppress(ConnectionError):
            self.send_response(status)
            self.send_header("location", "/elsewhere")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def echo():
    with EchoServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def line(custom_id, url="/v1/completions", method="POST", **body):
    body = body or {"prompt": custom_id}
    fields = {"custom_id": custom_id, "method": method, "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False).encode()


class Files:
    """An input and an output, and the command for them."""

    def __init__(self, folder):
        self.input = folder / "in.jsonl"
        self.output = folder / "out.jsonl"
        self.words = ["run-batch", "-i", self.input, "-o", self.output]

    def write(self, *lines):
        """A string stands for a completion with that prompt and custom_id."""
        lines = [line(entry) if isinstance(entry, str) else entry for entry in lines]
        self.input.write_bytes(b"".join(entry + b"\n" for entry in lines))

    def run(self, *flags, status=0, env=None):
        """Returns the messages."""
        result = run_forked(*self.words, *flags, env=env)
        assert result.returncode == status, result.stderr
        assert not result.stdout and "Traceback" not in result.stderr
        return result.stderr

    def start(self, *flags, env=None):
        return Process([*KVRELAY, *self.words, *flags], env, launch=forked_into())

    def wait_for_rows(self, count):
        eventually(lambda: self.output.exists() and self.output.read_text().count("\n") >= count)

    @property
    def rows(self):
        return [json.loads(text) for text in self.output.read_text().splitlines()]

    @property
    def texts(self):
        """The echoed prompts, or the statuses of errors."""
        responses = [row["response"] for row in self.rows]
        return [(each["body"] or {}).get("text", each["status_code"]) for each in responses]


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


def test_each_route_gives_the_reply_that_it_gives_over_http(agent, files):
    chat = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    bodies = {
        "/v1/chat/completions": chat,
        "/v1/completions": {"model": "m", "prompt": "Hi", "max_tokens": 9, "seed": 1},
        "/v1/responses": {"model": "m", "input": "Hi", "temperature": 0},
        "/v1/messages": chat | {"max_tokens": 200},
    }

    def text_of(body):
        parts = body.get("choices") or body.get("content") or body["output"][-1]["content"]
        return parts[-1].get("text") or parts[-1]["message"]["content"]

    good = [line(url, url, **body) for url, body in bodies.items()]
    refused = [line(f"{url}?", url, **body | {"temperature": 9}) for url, body in bodies.items()]
    files.write(*good, *refused)
    assert "4 answers and 4 errors" in files.run("--url", f"{agent.url}/v1")
    for row, (url, body) in zip(files.rows[:4], bodies.items(), strict=True):
        assert (row["custom_id"], row["error"], row["response"]["status_code"]) == (url, None, 200)
        assert text_of(row["response"]["body"]) == text_of(agent.http.post(url, json=body).json())
    for number, row in enumerate(files.rows[4:], 5):
        assert row["response"]["status_code"] == 400
        assert row["error"]["message"].startswith(f"Line {number}: ")
        assert "temperature" in row["error"]["message"]


def test_a_wrong_key_writes_no_row_and_the_right_one_is_taken_from_the_environment(keyed, files):
    files.write(line("a", prompt="Hi", max_tokens=1))
    assert "KVRELAY_API_KEY" in files.run("--url", keyed.url, "--api-key", "wrong", status=1)
    assert not files.output.exists()
    files.run("--url", keyed.url, env={"KVRELAY_API_KEY": "sesame\nanother"})
    assert files.rows[0]["response"]["body"]["usage"]["completion_tokens"] == 1


def test_each_bad_line_gets_a_row_that_names_it_and_costs_its_neighbours_nothing(echo, files):
    echo.decide = lambda prompt: {"refused": 400, "moved": 307}.get(prompt, 200)
    causes = {
        b'{"custom_id": "cut': "not JSON",
        b'{"custom_id": "caf\xe9"}': "not UTF-8",
        b"[" * 100_000: "nested too deeply",
        b"1" * 5000: "too many digits",
        b'["a"]': "not a JSON object",
        b'{"method": "POST"}': "custom_id is missing",
        line(7): "custom_id is 7",
        line("ok-0", prompt="again"): 'Line 1 already has the custom_id "ok-0"',
        line("ok-9", method="GET"): 'method is "GET"',  # The next good line may have this id.
        line("a", "/v1/embeddings"): "/v1/embeddings",
        line("b", f"{echo.url}/v1/completions"): "url is",
        line("c", "/v1/completions/../../elsewhere"): "url is",
        line("d", ["/v1/completions"]): "url is",
        b'{"custom_id": "\\ud800", "method": "POST", "url": "/v1/messages"}': "body is missing",
        line("e", prompt="e", stream=True): "stream",
        line("f", "/v1/responses", background=True): "background",
        line("refused"): "No refused.",
        line("moved"): "No moved.",
    }
    good = [f"ok-{index}" for index in range(len(causes))]
    files.write(*(entry for pair in zip(good, causes, strict=True) for entry in pair))
    assert "18 answers and 18 errors" in files.run("--url", echo.url)
    assert files.texts[::2] == good
    for index, (row, cause) in enumerate(zip(files.rows[1::2], causes.values(), strict=True)):
        assert row["error"]["line"] == 2 * index + 2
        assert row["error"]["message"].startswith(f"Line {2 * index + 2}: ")
        assert cause in row["error"]["message"]
    assert echo.paths <= {"/v1/models", "/ready", "/v1/completions"}

    before = files.output.read_bytes()
    echo.prompts.clear()
    files.run("--url", echo.url)
    assert files.output.read_bytes() == before
    assert sorted(echo.prompts) == ["moved", "refused"]


@pytest.mark.parametrize("between", [b"\r\n \r\n", b"\r", b"\n\xef\xbb\xbf"])
def test_byte_order_marks_blank_lines_and_other_line_ends_change_nothing(echo, files, between):
    prompts = ["a\u2028b\x85c", "Zürich", "z"]
    files.input.write_bytes(b"\xef\xbb\xbf" + between.join(map(line, prompts)))
    files.run("--url", echo.url)
    assert files.texts == prompts


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_rows_and_the_next_one_goes_on(echo, files, signum):
    files.write("slow", "b", b"bad", "c", "slower")
    echo.hold("slow", "slower")
    with files.start("--url", echo.url) as run:
        files.wait_for_rows(3)
        eventually(lambda: len(echo.prompts) == 4)
        assert "Another run is writing" in files.run("--url", echo.url, status=1)
        run.popen.send_signal(signum)
        status = run.popen.wait(60)
        if signum != signal.SIGKILL:
            assert status == 128 + signum
            assert "answers to 2 of 5 lines. Run the same command again" in run.output
    finished = [row for row in files.rows if not row["error"]]
    with files.output.open("ab") as output:
        output.write(files.output.read_bytes()[:50])

    echo.released.set()
    echo.prompts.clear()
    files.run("--url", echo.url)
    assert sorted(echo.prompts) == ["slow", "slower"]
    assert files.texts == ["slow", "b", 400, "c", "slower"]
    assert all(row in files.rows for row in finished)
    assert sorted(files.input.parent.iterdir()) == [files.input, files.output]


def test_a_last_row_without_its_line_feed_is_kept_as_are_a_link_and_a_mode(echo, files):
    target = files.output.with_name("target")
    files.output.symlink_to(target)
    files.write("b")
    files.run("--url", echo.url)
    target.write_bytes(target.read_bytes().rstrip())
    target.chmod(0o640)
    files.write("a", "b")
    files.run("--url", echo.url)
    assert files.texts == ["a", "b"] and echo.prompts == ["b", "a"]
    assert files.output.is_symlink() and target.stat().st_mode & 0o777 == 0o640


def test_a_full_disk_leaves_whole_rows_from_which_the_next_run_goes_on(echo, files):
    prompts = [f"p{index}" for index in range(20)]
    files.write(*prompts)
    echo.hold("p0")
    with files.start("--url", echo.url, "--max-inflight", 1) as run:
        eventually(lambda: echo.prompts)
        resource.prlimit(run.popen.pid, resource.RLIMIT_FSIZE, (1500, 1500))
        echo.released.set()
        assert run.popen.wait(60) == 1
        assert f"Cannot write to {files.output}" in run.output
    kept_count = len(files.rows)
    assert 0 < kept_count < 20
    echo.prompts.clear()
    files.run("--url", echo.url)
    assert files.texts == prompts and len(echo.prompts) == 20 - kept_count


def test_a_server_that_hangs_stops_the_run_and_its_open_lines_get_no_rows(echo, files):
    files.write("a", "hung")
    echo.hold("hung")
    with files.start("--url", echo.url, "--retry-timeout", 0) as run:
        files.wait_for_rows(1)
        echo.is_ready = False
        assert run.popen.wait(60) == 1
        assert "has gone away" in run.output and "again to go on" in run.output
    assert files.texts == ["a"]


def test_a_short_absence_of_the_server_costs_no_row(echo, files):
    files.write("dropped", "unavailable")
    echo.is_ready = False
    echo.decide = lambda prompt: 200 if echo.is_ready else {"unavailable": 503}.get(prompt)
    with files.start("--url", echo.url) as run:
        run.expect("The server is away")
        echo.is_ready = True
        assert run.popen.wait(60) == 0
    assert files.texts == ["dropped", "unavailable"]


def test_a_line_on_which_a_ready_server_keeps_failing_is_left_to_the_next_run(echo, files):
    files.write("a", "poison", "c")
    echo.decide = lambda prompt: 503 if prompt == "poison" else 200
    assert "The server failed on 1 line" in files.run("--url", echo.url, status=1)
    assert files.texts == ["a", 503, "c"]
    echo.decide = lambda prompt: 200
    echo.prompts.clear()
    files.run("--url", echo.url)
    assert files.texts == ["a", "poison", "c"] and echo.prompts == ["poison"]


def test_as_many_requests_are_sent_at_once_as_max_inflight_allows(echo, files):
    prompts = [f"p{index}" for index in range(150)]
    files.write(*prompts)
    echo.hold(*prompts)
    with files.start("--url", echo.url, "--max-inflight", 120) as run:
        eventually(lambda: len(echo.prompts) >= 120)
        echo.paths.clear()
        eventually(lambda: "/ready" in echo.paths)
        assert len(echo.prompts) == 120
        echo.released.set()
        assert run.popen.wait(60) == 0
    assert files.texts == prompts


def test_after_429_fewer_requests_are_sent_at_once_and_none_is_lost(echo, files):
    prompts = [f"p{index}" for index in range(16)]
    files.write(*prompts)
    all_have_come = threading.Barrier(16)

    def decide(prompt):
        if echo.prompts.count(prompt) == 1:
            all_have_come.wait()
            return 429
        echo.released.wait()
        return 200

    echo.decide = decide
    with files.start("--url", echo.url) as run:
        eventually(lambda: len(echo.prompts) >= 16 + 8)
        echo.paths.clear()
        eventually(lambda: "/ready" in echo.paths)
        assert len(echo.prompts) == 16 + 8
        echo.released.set()
        assert run.popen.wait(60) == 0
    assert files.texts == prompts


def test_a_line_that_only_gets_429_has_an_error_row_once_the_others_are_answered(echo, files):
    files.write("refused", "b", "c")
    echo.decide = lambda prompt: 429 if prompt == "refused" else 200
    said = files.run("--url", echo.url, "--retry-timeout", 1, status=1)
    assert "The server failed on 1 line" in said
    assert files.texts == [429, "b", "c"] and echo.prompts.count("refused") > 1


def test_a_server_that_answers_everything_with_429_ends_the_run(echo, files):
    files.write(*(f"p{index}" for index in range(1000)))
    echo.decide = lambda prompt: 429
    said = files.run("--url", echo.url, "--retry-timeout", 0, "--max-inflight", 2, status=1)
    assert "every request with 429" in said and "--retry-timeout" in said and "No p" in said
    assert len(echo.prompts) < 100


def test_an_answer_to_a_changed_line_or_of_another_model_is_neither_used_nor_lost(echo, files):
    files.write("a", "b")
    files.run("--url", echo.url)
    before = files.output.read_bytes()
    echo.model = "other"
    said = files.run("--url", echo.url, status=1)
    assert "has 2 stale answers from an earlier run. Another model" in said
    echo.model = "m"
    files.write("a")
    assert 'no longer has a valid line with the custom_id "b"' in files.run(
        "--url", echo.url, status=1
    )
    files.write(line("a", prompt="changed"), "b")
    assert 'Line 1, with the custom_id "a", has changed' in files.run("--url", echo.url, status=1)
    assert files.output.read_bytes() == before

    echo.prompts.clear()
    files.run("--url", echo.url, "--drop-stale")
    assert files.texts == ["changed", "b"] and echo.prompts == ["changed"]


@pytest.mark.parametrize("content", [b"notes\n", b"\nnotes", line("a"), b'{"id": "vllm-1"}\n'])
def test_a_file_that_is_no_output_of_ours_is_left_alone(files, content):
    files.write("a")
    files.output.write_bytes(content)
    said = files.run("--model", "absent", "--drop-stale", status=1)
    assert "is not a row of `kvrelay run-batch`" in said
    assert files.output.read_bytes() == content


def test_a_problem_with_a_file_is_reported_before_the_model_is_looked_at(files, tmp_path):
    def refusal(*flags):
        said = files.run("--model", tmp_path / "absent", *flags, status=1)
        assert "Checking" not in said
        return said

    assert f"Cannot read {files.input}: No such file" in refusal()
    files.write("a")
    os.link(files.input, tmp_path / "link")
    assert "are the same file" in refusal("-o", tmp_path / "link")
    assert "Is a directory" in refusal("-o", tmp_path)
    assert "No such file" in refusal("-o", tmp_path / "absent" / "out")
    assert files.input.read_bytes() == line("a") + b"\n"
    files.input.write_text(line("a").decode(), encoding="utf-16")
    assert "not UTF-8" in refusal() and files.texts == [400]


def test_without_a_server_the_message_names_both_ways_to_get_one(files):
    files.write("a")
    said = files.run("--url", f"127.0.0.1:{free_port()}", status=1)
    assert "kvrelay serve" in said and "--model" in said
    assert not files.output.exists()


def test_pipes_work_and_get_their_rows_in_the_order_of_the_input(echo):
    def decide(prompt):
        if prompt == "first":
            eventually(lambda: "third" in echo.prompts)  # So the second has its row by then.
        return 200

    echo.decide = decide
    flags = ["-i", "-", "-o", "/dev/stdout", "--url", echo.url, "--max-inflight", "2"]
    prompts = ["first", "second", "third"]
    requests = b"\n".join(map(line, prompts))
    output = subprocess.check_output([*KVRELAY, "run-batch", *flags], input=requests, timeout=60)
    assert [json.loads(text)["custom_id"] for text in output.splitlines()] == prompts


def test_an_interrupted_run_gives_a_stream_the_rows_that_were_waiting(echo, files):
    files.write("slow", "b", "slower")
    echo.hold("slow", "slower")
    with files.start("--url", echo.url, "-o", "-", "--max-inflight", 2) as run:
        eventually(lambda: "slower" in echo.prompts)
        run.popen.send_signal(signal.SIGTERM)
        assert run.popen.wait(60) == 128 + signal.SIGTERM
        assert '"custom_id":"b"' in run.output


def test_a_terminal_gets_a_progress_bar(echo, files):
    files.write("a", "slow")
    echo.hold("slow")
    screen, terminal = pty.openpty()
    launch = forked_into(stderr_path=os.ttyname(terminal))
    command = [*KVRELAY, *files.words, "--url", echo.url]
    with Process(command, {"TERM": "xterm", "NO_COLOR": "1"}, launch=launch) as run:
        shown = b""
        while b"1/2" not in shown:
            shown += os.read(screen, 4096)
        echo.released.set()
        while b"2 answers and 0 errors" not in shown:
            shown += os.read(screen, 4096)
        assert run.popen.wait(60) == 0
    os.close(screen)
    os.close(terminal)
    assert "━".encode() in shown


def private_flags(agent_folder):
    return [agent_folder, "--prefill-workers=0", "--kv-cache-tokens=8192", "--served-model-name=m"]


def test_a_private_cluster_is_started_only_while_there_are_lines_to_send(agent_folder, echo, files):
    files.write(line("a", model="m", prompt="Hi", max_tokens=3, ignore_eos=True), b"bad")
    flags = [*private_flags(agent_folder), "--port", echo.server_port]
    # Neither a proxy nor the Redis of another cluster has a part in it.
    env = {"http_proxy": echo.url, "no_proxy": "", "KVRELAY_REDIS_URL": "unix:///absent"}
    said = files.run(*flags, "--audit-fraction=1", env=env)
    assert "Audits: 1 matched, 0 mismatched, 0 skipped." in said
    assert "--port has no effect" in said and "Loading the model" in said
    assert files.rows[0]["response"]["body"]["usage"]["completion_tokens"] == 3
    assert not echo.paths

    assert "Loading the model" not in files.run(*flags)
    assert len(files.rows) == 2
    assert "other flags that shape replies" in files.run(*flags, "--dtype", "float32", status=1)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGKILL])
def test_a_private_cluster_admits_nobody_else_and_ends_with_its_batch(agent_folder, files, signum):
    long = {"prompt": "Hi", "max_tokens": 4000, "ignore_eos": True}
    files.write(line("a", prompt="Hi", max_tokens=1), *(line(str(n), **long) for n in range(500)))
    env = {"TMPDIR": str(files.input.parent)}  # A cluster that is killed leaves its logs.
    with files.start(*private_flags(agent_folder), "--max-inflight", 2, env=env) as run:
        files.wait_for_rows(1)
        batch = psutil.Process(run.popen.pid)
        children = batch.children(recursive=True)
        (gateway,) = {each.raddr for each in batch.net_connections() if each.raddr}
        assert gateway.ip == "127.0.0.1"
        assert httpx.get(f"http://127.0.0.1:{gateway.port}/v1/models").status_code == 401
        run.popen.send_signal(signum)
        run.popen.wait(60)
    assert len(children) >= 4
    eventually(lambda: all(map(is_gone, children)))


def test_a_model_that_cannot_start_gives_its_cause_and_leaves_no_output(files, tmp_path):
    files.write("a")
    said = files.run("--model", tmp_path, status=1)
    assert "config.json" in said and "did not start" in said
    assert not files.output.exists()

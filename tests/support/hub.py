"""A model hub on loopback, with the models team/open and team/gated."""

import hashlib
import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


@contextmanager
def mock_hub(commits, refs, monkeypatch, home):
    """Runs the hub, and gives the list of the files that it is asked for.

    `commits` are folders by hash, and `refs` are hashes by name, which a test may move. Only new
    processes use this hub, because the hub's library reads its address once, as it is imported.
    """
    asked = []

    def answer(path):
        if "team/open" not in path and "team/gated" not in path:
            return 404, {"X-Error-Code": "RepoNotFound"}, b""
        named = re.search(r"/(?:revision|tree|resolve)/([^/?]+)", path)
        revision = named[1] if named else "main"
        commit = refs.get(revision, revision)
        if commit not in commits:
            return 404, {"X-Error-Code": "RevisionNotFound"}, b""
        headers = {"X-Repo-Commit": commit}
        folder = commits[commit]
        files = sorted(path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
        if "/tree/" in path:
            entries = [
                {
                    "type": "file",
                    "path": str(file),
                    "size": (folder / file).stat().st_size,
                    "oid": str(file),
                }
                for file in files
            ]
            return 200, headers, json.dumps(entries).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": str(file)} for file in files]
            info = {"id": "team/any", "sha": commit, "siblings": siblings}
            return 200, headers, json.dumps(info).encode()
        if "gated" in path:
            return 401, {"X-Error-Code": "GatedRepo"}, b""
        name = unquote(path[named.end() + 1 :])
        asked.append(name)
        body = (folder / name).read_bytes()
        return 200, headers | {"ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path)
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(home / "default"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        try:
            yield asked
        finally:
            server.shutdown()

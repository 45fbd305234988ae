"""The page at /, as one document that may load nothing else and run no script but its own."""

from base64 import b64encode
from functools import cache
from hashlib import sha256
from importlib.resources import files

from fastapi.responses import HTMLResponse


def response() -> HTMLResponse:
    document, policy = _assemble()
    return HTMLResponse(document, headers={"content-security-policy": policy})


@cache
def _assemble() -> tuple[str, str]:
    """Returns the document with its style and script inlined, and its content security policy."""
    style = _read("page.css")
    script = _read("page.js")
    document = _read("page.html").replace("/* page.css */", style).replace("/* page.js */", script)
    directives = [
        "default-src 'none'",
        f"style-src {_hash_source(style)}",
        f"script-src {_hash_source(script)}",
        "connect-src 'self'",
        "img-src data:",
        "base-uri 'none'",
        "form-action 'none'",
        "frame-ancestors 'none'",
    ]
    return document, "; ".join(directives)


def _read(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash_source(inline_text: str) -> str:
    """Returns the source expression by which a policy allows exactly this inline text."""
    digest = sha256(inline_text.encode()).digest()
    return f"'sha256-{b64encode(digest).decode()}'"

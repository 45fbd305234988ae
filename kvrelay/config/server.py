"""How commands that talk to a running server read their --url and --api-key."""

import os

_KEY_VARIABLES = ("KVRELAY_API_KEY", "VLLM_API_KEY")


def base_url(given: str) -> str:
    return (given if "://" in given else f"http://{given}").rstrip("/").removesuffix("/v1")


def key_headers(given: str | None) -> dict[bytes, bytes]:
    """With the first key, of the flag or else of the server's own variables."""
    keys = (given or next(filter(None, map(os.environ.get, _KEY_VARIABLES)), "")).split()
    return {b"authorization": f"Bearer {keys[0]}".encode()} if keys else {}

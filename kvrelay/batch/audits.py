"""Sees a private cluster's audits through, which would otherwise end with the batch."""

import asyncio
from collections.abc import Callable

import httpx

from kvrelay.batch.server import Endpoint

_POLL_S = 0.2
_TIMEOUT_S = 30.0


async def finish_audits(endpoint: Endpoint, say: Callable[[str], None]) -> None:
    """Waits until no audit is open, and says how they ended. The router limits each one's time."""
    has_said_so = False
    async with httpx.AsyncClient(**endpoint.client_settings(), timeout=_TIMEOUT_S) as client:
        while True:
            try:
                audits = (await client.get("/cluster")).raise_for_status().json()["audits"]
            except httpx.HTTPError:
                say("The audits' results are lost, because the cluster does not answer.")
                return
            if not audits["open"]:
                break
            if not has_said_so:
                has_said_so = True
                say(f"Waiting for the audits that are still open: {audits['open']:,}.")
            await asyncio.sleep(_POLL_S)
    counts = [f"{audits[key]:,} {key}" for key in ("matched", "mismatched", "skipped")]
    say(f"Audits: {', '.join(counts)}.")

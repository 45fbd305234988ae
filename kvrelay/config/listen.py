"""Where a service listens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Listen:
    host: str
    port: int  # 0: any free port
    advertise_host: str | None = None

"""How the commands that talk to a running server reach it."""

from kvrelay.config.api import API_KEY_VARIABLES
from kvrelay.config.options import Options, flag


def base_url(given: str) -> str:
    """Returns the server's root, given a URL that may lack its scheme or end in /v1."""
    url = given if "://" in given else f"http://{given}"
    return url.rstrip("/").removesuffix("/v1")


class ServerUrlOptions(Options):
    """The server."""

    url: str = flag("http://127.0.0.1:8000", "the server's address")


class ClientOptions(ServerUrlOptions):
    """The server."""

    api_key: str | None = flag(
        None, "the server's key, if it has one", metavar="KEY", secret_variables=API_KEY_VARIABLES
    )

    @property
    def auth_headers(self) -> dict[bytes, bytes]:
        """The header with the first key. The server's own variable may list several."""
        if not self.api_key:
            return {}
        first_key = self.api_key.split()[0]
        return {b"authorization": f"Bearer {first_key}".encode()}

"""Who may talk to this process, and how it proves itself to others."""

import hmac
import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from kvrelay.config.api import ClusterSecurity, PublicSecurity
from kvrelay.config.options import Options
from kvrelay.errors import StartError

_PRINTABLE_ASCII = re.compile(r"[!-~]+")


@dataclass(frozen=True)
class Policy:
    """The keys and certificates of one process, for all of its servers and channels."""

    # The keys that callers may send. If there is none, everybody is admitted.
    accepted: tuple[str, ...] = field(default=(), repr=False)
    # The flag that sets the accepted keys, for messages.
    flag: str = "--api-key"
    # The key that this process sends to the services behind it.
    presented: str = field(default="", repr=False)
    tls: PublicSecurity = field(default_factory=PublicSecurity)
    # A gateway's channels lead to routers, which may use TLS. Channels to workers never do.
    dials_routers: bool = False
    # A router or worker that has no cluster token must not listen beyond loopback.
    loopback_only: bool = False

    def admits(self, authorization: bytes) -> bool:
        return not self.accepted or bool(self.key_in(authorization))

    def key_in(self, authorization: bytes) -> str:
        """Returns the accepted key that an Authorization header carries, or "" if there is none."""
        scheme, _, given = authorization.partition(b" ")
        # Every key is compared, in constant time, so that timing gives none of them away.
        matches = [key for key in self.accepted if hmac.compare_digest(given.strip(), key.encode())]
        return matches[0] if matches and scheme.lower() == b"bearer" else ""

    @property
    def refusal(self) -> str:
        return (
            f"The key is missing or wrong. This server was started with {self.flag}: "
            "send that as 'Authorization: Bearer KEY'."
        )


_policy = Policy()


def policy() -> Policy:
    return _policy


def configure(config: Options) -> None:
    """Checks and sets this process's policy. Call it once, before any server or channel opens."""
    global _policy
    check(config)
    public = config.extract(PublicSecurity)
    cluster_token = config.extract(ClusterSecurity).cluster_token
    # A gateway faces only clients, a worker only the cluster, and a router both.
    if not isinstance(config, ClusterSecurity):
        _policy = _gateway_policy(public)
    elif not isinstance(config, PublicSecurity):
        _policy = _worker_policy(cluster_token)
    else:
        _policy = _router_policy(public, cluster_token)


def check(config: Options) -> None:
    """Raises StartError if a key, the cluster token or a certificate cannot be used."""
    if isinstance(config, ClusterSecurity) and config.cluster_token is not None:
        _check_secrets("--cluster-token (or KVRELAY_CLUSTER_TOKEN)", [config.cluster_token])
    if isinstance(config, PublicSecurity):
        _check_secrets("--api-key (or KVRELAY_API_KEY, or VLLM_API_KEY)", config.api_key)
        _check_tls_flags(config)
        _check_tls_files(config)


def _gateway_policy(public: PublicSecurity) -> Policy:
    presented = public.api_key[0] if public.api_key else ""
    return Policy(accepted=public.api_key, presented=presented, tls=public, dials_routers=True)


def _router_policy(public: PublicSecurity, cluster_token: str | None) -> Policy:
    return Policy(
        accepted=public.api_key,
        presented=cluster_token or "",
        tls=public,
        loopback_only=not cluster_token,
    )


def _worker_policy(cluster_token: str | None) -> Policy:
    if not cluster_token:
        return Policy(flag="--cluster-token", loopback_only=True)
    return Policy(accepted=(cluster_token,), flag="--cluster-token", presented=cluster_token)


def _check_secrets(name: str, values: Sequence[str]) -> None:
    if not all(_PRINTABLE_ASCII.fullmatch(value) for value in values):
        raise StartError(f"{name} must be printable ASCII with no spaces, and not empty.")


def _check_tls_flags(options: PublicSecurity) -> None:
    if options.ssl_cert_reqs == ssl.CERT_OPTIONAL:
        raise StartError("--ssl-cert-reqs 1 is not supported, because gRPC lacks it. Use 0 or 2.")
    if options.ssl_cert_reqs and not options.ssl_ca_certs:
        raise StartError("--ssl-cert-reqs 2 needs --ssl-ca-certs, to check clients against.")
    if (options.ssl_keyfile or options.ssl_ca_certs) and not options.ssl_certfile:
        raise StartError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")


def _check_tls_files(options: PublicSecurity) -> None:
    def refuse_password() -> NoReturn:
        raise StartError("The private key is encrypted. Give --ssl-keyfile a plain one.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if options.ssl_keyfile is not None:
        _check_readable("--ssl-keyfile", options.ssl_keyfile)
    if options.ssl_certfile is not None:
        with _loading("--ssl-certfile", options.ssl_certfile, "a certificate with its private key"):
            context.load_cert_chain(options.ssl_certfile, options.ssl_keyfile, refuse_password)
    signers = {"--ssl-ca-certs": options.ssl_ca_certs, "--router-ca-certs": options.router_ca_certs}
    for flag, path in signers.items():
        if path is not None:
            with _loading(flag, path, "a certificate"):
                context.load_verify_locations(path)


def _check_readable(flag: str, path: str) -> None:
    try:
        Path(path).read_bytes()
    except OSError as error:
        raise StartError(f"Cannot read {flag} {path}: {error.strerror}.") from None


@contextmanager
def _loading(flag: str, path: str, expected: str) -> Iterator[None]:
    """Names the flag and the file in an error, which OpenSSL's own message does not."""
    _check_readable(flag, path)
    try:
        yield
    except ssl.SSLError as error:
        cause = (error.reason or "not PEM").replace("_", " ").lower()
        raise StartError(f"{flag} {path} is not {expected}: {cause}.") from None

"""Who may talk to this process, and how it proves itself to others."""

import argparse
import hmac
import os
import re
import ssl
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from kvrelay.config.api import ClusterSecurity, PublicSecurity
from kvrelay.config.options import read
from kvrelay.errors import StartError

VLLM_KEY_VARIABLE = "VLLM_API_KEY"  # or a deployment that moves here would lose its key unnoticed


@dataclass(frozen=True)
class Policy:
    accepted: tuple[str, ...] = field(default=(), repr=False)  # from callers; empty admits all
    flag: str = "--api-key"  # that gives them
    presented: str = field(default="", repr=False)  # to the services behind this one
    tls: PublicSecurity = field(default_factory=PublicSecurity)
    dials_routers: bool = False
    loopback_only: bool = False  # a router or worker that has no cluster token

    def admits(self, authorization: bytes) -> bool:
        return not self.accepted or bool(self.key_in(authorization))

    def key_in(self, authorization: bytes) -> str:
        """The accepted key that an Authorization header carries, or "" if it carries none."""
        scheme, _, given = authorization.partition(b" ")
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


def configure(args: argparse.Namespace) -> None:
    """Called once, before any server or channel is opened."""
    global _policy
    token = _cluster_token(args) if args.command != "gateway" else ""
    if args.command in ("prefill", "decode"):
        _policy = Policy(
            (token,) if token else (), "--cluster-token", token, loopback_only=not token
        )
        return
    public = _public(args)
    if args.command == "gateway":
        presented = public.api_key[0] if public.api_key else ""
        _policy = Policy(public.api_key, presented=presented, tls=public, dials_routers=True)
    else:
        _policy = Policy(public.api_key, presented=token, tls=public, loopback_only=not token)


def check(args: argparse.Namespace) -> PublicSecurity:
    """Finds now what would stop one of `serve`'s children later."""
    _cluster_token(args)
    return _public(args)


def _cluster_token(args: argparse.Namespace) -> str:
    token = read(args, ClusterSecurity).cluster_token
    _check_secrets("--cluster-token (or KVRELAY_CLUSTER_TOKEN)", [] if token is None else [token])
    return token or ""


def _public(args: argparse.Namespace) -> PublicSecurity:
    options = read(args, PublicSecurity)
    if not options.api_key and (key := os.environ.get(VLLM_KEY_VARIABLE, "").strip()):
        options = replace(options, api_key=(key,))
    _check_secrets(f"--api-key (or KVRELAY_API_KEY, or {VLLM_KEY_VARIABLE})", options.api_key)
    _check_tls(options)
    return options


def _check_secrets(name: str, values: Sequence[str]) -> None:
    if not all(re.fullmatch(r"[!-~]+", value) for value in values):
        raise StartError(f"{name} must be printable ASCII with no spaces, and not empty.")


def _check_tls(options: PublicSecurity) -> None:
    if options.ssl_cert_reqs == ssl.CERT_OPTIONAL:
        raise StartError("--ssl-cert-reqs 1 is not supported, because gRPC lacks it. Use 0 or 2.")
    if options.ssl_cert_reqs and not options.ssl_ca_certs:
        raise StartError("--ssl-cert-reqs 2 needs --ssl-ca-certs, to check clients against.")
    if (options.ssl_keyfile or options.ssl_ca_certs) and not options.ssl_certfile:
        raise StartError("--ssl-keyfile and --ssl-ca-certs need --ssl-certfile.")

    def no_password() -> NoReturn:
        raise StartError("The private key is encrypted. Give --ssl-keyfile a plain one.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    for name in ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "router_ca_certs"):
        flag = f"--{name.replace('_', '-')}"
        if (path := getattr(options, name)) is None:
            continue
        try:
            Path(path).read_bytes()
            if name == "ssl_certfile":
                context.load_cert_chain(path, options.ssl_keyfile, no_password)
            elif name != "ssl_keyfile":
                context.load_verify_locations(path)
        except ssl.SSLError as error:
            wanted = " with its private key" if name == "ssl_certfile" else ""
            cause = (error.reason or "not PEM").replace("_", " ").lower()
            raise StartError(f"{flag} {path} is not a certificate{wanted}: {cause}.") from None
        except OSError as error:
            raise StartError(f"Cannot read {flag} {path}: {error.strerror}.") from None

"""Keys, tokens and certificates are checked before anything starts."""

import pytest

from kvrelay.cli import flags
from kvrelay.errors import StartError
from kvrelay.services.runtime import network, security

KEY = "sk-first-key"
OTHER_KEY = "sk-second-key"


@pytest.mark.parametrize(
    ("host", "keys", "warns"),
    [("0.0.0.0", (), True), ("0.0.0.0", (KEY,), False), ("127.0.0.1", (), False)],
)
def test_listening_beyond_loopback_with_no_key_warns(host, keys, warns, monkeypatch, caplog):
    monkeypatch.setattr(security, "_policy", security.Policy(keys))
    network.warn_if_open(host)
    assert ("with no --api-key" in caplog.text) == warns


def test_bad_keys_and_certificates_stop_the_start(pem):
    for given, cause in [
        (["--api-key", "clé"], "printable ASCII"),
        (["--cluster-token", "two words"], "no spaces"),
        (["--ssl-certfile", pem.cert], "not a certificate with its private key"),
        (["--ssl-certfile", pem.ca, "--ssl-keyfile", pem.key], "mismatch"),
        (["--ssl-certfile", pem.cert, "--ssl-keyfile", "missing"], "Cannot read --ssl-keyfile"),
        (["--ssl-keyfile", pem.key], "need --ssl-certfile"),
        ([*pem.flags, "--ssl-cert-reqs", 2], "needs --ssl-ca-certs"),
    ]:
        with pytest.raises(StartError, match=cause):
            security.check(flags.parse(["serve", "model", *map(str, given)]))


def test_a_name_may_come_before_the_model_but_a_key_is_never_taken_for_one(capsys):
    args = flags.parse(["serve", "--served-model-name", "a", "b", "org/model"])
    assert (args.model, list(args.served_model_name)) == ("org/model", ["a", "b"])
    with pytest.raises(SystemExit):
        flags.parse(["serve", "--api-key", KEY, OTHER_KEY])
    assert "sk-" not in capsys.readouterr().err

"""A Redis password reaches no message, and only a process that connects loads redis-py."""

import asyncio
import subprocess
import sys

import pytest

from kvrelay.directory import schema
from kvrelay.errors import StartError


@pytest.mark.parametrize("password", ["hunter2/x9", "hunter2?x9", "hunter2#x9", "[hunter2]"])
def test_an_unescaped_password_is_not_quoted(password):
    with pytest.raises(StartError, match="Percent-encode") as raised:
        asyncio.run(schema.connect(f"redis://:{password}@127.0.0.1:1"))
    assert "hunter2" not in str(raised.value)


def test_the_start_of_a_password_does_not_pass_for_a_port():
    with pytest.raises(ValueError):
        schema._check_password_is_whole("redis://:1234/x9@h")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("redis://:s/ec@h", "redis://h"),
        ("rediss://u:s@ec@h:1/2?password=x", "rediss://h:1/2"),
        ("redis://h?password=s@ec", "redis://..."),
        ("unix:///run/a@b.sock?password=x", "unix:///run/a@b.sock"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert schema.without_password(url) == shown


def test_importing_the_directory_does_not_load_redis_py():
    program = (
        "import sys, kvrelay.directory.publisher, kvrelay.directory.view;"
        "print('redis' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"

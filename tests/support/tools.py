"""Programs that some tests need, and that a machine may lack."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent.parent


def lacking(reason):
    """Skips the test, except where every test must run."""
    (pytest.fail if os.environ.get("KVRELAY_TEST_ALL") else pytest.skip)(reason)


def tool(*names):
    """Returns the path of the first of these programs that is installed."""
    path = f"{ROOT / '.venv/tools/bin'}:{os.environ['PATH']}:/usr/sbin"
    for name in names:
        if found := shutil.which(name, path=path):
            return found
    return lacking(f"there is no {names[0]}: run `make test-tools`")


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout

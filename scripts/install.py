"""Installs kvrelay into .venv for the Makefile, and shows its progress.

    python3 scripts/install.py serving       What serving needs, and this processor's kernels.
    python3 scripts/install.py development   Every extra and tool, and every instruction set.

The dependencies are installed while the kernels are compiled. Run it from the repository's root.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

VENV = Path(".venv")
KERNELS = Path("kvrelay/kernels/cpu")
PIP_INSTALL = [str(VENV / "bin/pip"), "install", "--constraint", "constraints.txt"]
PROGRESS_INTERVAL_S = 5
FAILURE_LINES = 30


class Task:
    """A command that runs in the background, with its output in a log."""

    def __init__(self, title: str, log_name: str, command: list[str], **environment: str) -> None:
        self.title = title
        self.log = VENV / log_name
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ | environment,
                start_new_session=True,
            )

    def stop(self) -> None:
        """Ends the command, together with any compiler that it has started."""
        if self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGTERM)
            self.process.wait()

    def last_lines(self, count: int) -> str:
        return "\n".join(self.log.read_text(errors="replace").splitlines()[-count:])


def requirements(*, with_extras: bool) -> list[str]:
    import tomllib  # Older versions of Python lack this, and are turned away first.

    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    wanted = list(project["dependencies"])
    if with_extras:
        for extra in project["optional-dependencies"].values():
            wanted += [each for each in extra if not each.startswith("kvrelay[")]
    return wanted


def follow(tasks: list[Task]) -> None:
    """Says what the tasks are doing until all have ended. Exits at the first one that fails."""
    began_s = time.monotonic()
    next_progress_s = PROGRESS_INTERVAL_S
    while tasks:
        time.sleep(0.1)
        elapsed_s = time.monotonic() - began_s
        for task in [task for task in tasks if task.process.poll() is not None]:
            if task.process.returncode != 0:
                sys.exit(f"{task.last_lines(FAILURE_LINES)}\n{task.title} failed. See {task.log}.")
            print(f"{elapsed_s:5.0f} s  {task.title}: done", flush=True)
            tasks.remove(task)
        if tasks and elapsed_s >= next_progress_s:
            next_progress_s += PROGRESS_INTERVAL_S
            titles = ", ".join(task.title for task in tasks)
            print(f"{elapsed_s:5.0f} s  {titles} ...", flush=True)


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("kvrelay needs Python 3.11 or later. Name one: make PYTHON=python3.11")
    for_development = {"serving": False, "development": True}[sys.argv[1]]
    print(f"Installing kvrelay into .venv, for {sys.argv[1]}.", flush=True)
    if not (VENV / "bin/pip").exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
    # A library that fails to build must not leave an outdated one in its place. Without the
    # Makefile's stamps, an install that is cut short is begun again.
    for outdated in (VENV / "serving", VENV / "installed", *KERNELS.glob("*.so")):
        outdated.unlink(missing_ok=True)

    # Serving imports few of the installed modules, and Python compiles those when it needs them.
    bytecode = [] if for_development else ["--no-compile"]
    tasks = [
        Task(
            "Installing the dependencies",
            "install.log",
            [*PIP_INSTALL, *bytecode, *requirements(with_extras=for_development)],
        ),
        Task(
            "Compiling the CPU kernels",
            "build.log",
            [*PIP_INSTALL, "--verbose", "--no-deps", "--editable", "."],
            KVRELAY_BUILD_KERNELS="all" if for_development else "host",
        ),
    ]
    try:
        follow(tasks)
    finally:
        for task in tasks:
            task.stop()
    if not any(KERNELS.glob("*.so")):
        print("No CPU kernels could be compiled, so serving will be slow. See .venv/build.log.")


if __name__ == "__main__":
    # The tasks have sessions of their own, so each way of stopping this script must pass it on.
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, lambda number, _: sys.exit(128 + number))
    main()

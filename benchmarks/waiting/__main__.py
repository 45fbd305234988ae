"""Runs a kvrelay command. `serve` starts its services through this module too."""

import sys

from kvrelay.launch import spawn


def main() -> None:
    # The modules that start services copy this name, so it is changed before they are imported.
    vars(spawn).update(KVRELAY=(sys.executable, "-m", "benchmarks.waiting"))
    if sys.argv[1:2] == ["decode"]:
        from kvrelay.kernels.choice import use_interpreter

        use_interpreter()
        from benchmarks.waiting.backend import install

        install()

    from kvrelay.cli.main import main as run_kvrelay

    run_kvrelay()


if __name__ == "__main__":
    main()

"""Finds out what is installed without importing it, and words the pip commands that repair it."""

import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

NIXL_PACKAGES = ("nixl", "nixl-cu12", "nixl-cu13")

_FORCE_REINSTALL = "--force-reinstall --no-deps"


def version(package: str) -> str | None:
    """Returns the installed version, or None if the package is missing."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def nixl_versions() -> str:
    return ", ".join(f"{package} {version(package) or 'missing'}" for package in NIXL_PACKAGES)


def nixl_disagreement() -> str:
    """Returns what is wrong with NIXL's three packages, or "" if they agree and one suits torch."""
    versions = {version(package) for package in NIXL_PACKAGES}
    if len(versions) > 1 or None in versions:
        return f"The three nixl packages must have one version, and have: {nixl_versions()}."
    cuda = _torch_cuda_version()
    if cuda and f"nixl-cu{_major(cuda)}" not in NIXL_PACKAGES:
        return (
            f"torch has CUDA {cuda}, and nixl is built for 12 and 13 only. Install another torch."
        )
    return ""


def cuda_mismatch(module: str, wanted_major: int) -> str:
    """Explains why a module could not load a library of this major version of CUDA."""
    nixl_build = re.search(r"^nixl\w*_cu(\d+)", module)
    package = f"nixl-cu{nixl_build[1]}" if nixl_build else module
    cuda = _torch_cuda_version()
    torch_has = f"has CUDA {cuda}" if cuda else "has no CUDA"
    text = f"{package} wants CUDA {wanted_major}, and torch {version('torch')} {torch_has}."
    if cuda and _major(cuda) == str(wanted_major):
        text += " They agree, so torch's CUDA libraries are missing or not on the loader's path."
    if module.startswith("nixl"):
        text += f" Installed: {nixl_versions()}."
    return text


def reinstall(package: str) -> str:
    """Returns advice on how to install a package afresh, or "" if no package is given."""
    if not package:
        return ""
    if package == "kvrelay":
        return "Install kvrelay again, which builds its kernels."
    if package == "nixl":
        # Without --no-deps, nixl's dependencies would bring in another torch.
        pinned = _pinned_nixl_version()
        requirements = " ".join(_requirement(name, pinned) for name in NIXL_PACKAGES)
        advice = _pip_advice(f"{_FORCE_REINSTALL} {requirements}")
        return f"{advice}\nColocated serving (--prefill-workers 0) does not need nixl."
    if installed := version(package):
        return _pip_advice(f"{_FORCE_REINSTALL} {_requirement(package, installed)}")
    return _pip_advice(package)


def _pip_advice(arguments: str) -> str:
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return f"To install it afresh for this Python ({python}): pip install {arguments}"


def _requirement(package: str, wanted_version: str | None) -> str:
    if not wanted_version:
        return package
    public_version = wanted_version.partition("+")[0]  # This drops a suffix such as +cpu.
    return f"{package}=={public_version}"


def _pinned_nixl_version() -> str | None:
    """Returns the version of nixl that kvrelay requires, or else the one that is installed."""
    for requirement in metadata.requires("kvrelay") or []:
        if pin := re.fullmatch(r"nixl==(\S+)", requirement):
            return pin[1]
    return version("nixl")


def _torch_cuda_version() -> str | None:
    """Returns the version of CUDA that torch was built for, as its version.py gives it."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:
        return None
    path = Path(spec.origin).with_name("version.py")
    if not path.exists():
        return None
    found = re.search(r"^cuda\b[^=]*= *['\"]([\d.]+)", path.read_text(), re.MULTILINE)
    return found[1] if found else None


def _major(dotted_version: str) -> str:
    return dotted_version.partition(".")[0]

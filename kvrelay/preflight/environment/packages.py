"""What is installed, known without importing it, and the pip commands that repair it."""

import re
import sys
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

NIXL_PACKAGES = ("nixl", "nixl-cu12", "nixl-cu13")


def version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def torch_cuda() -> str | None:
    """The version of CUDA that torch was built for."""
    spec = find_spec("torch")
    path = Path(spec.origin).with_name("version.py") if spec and spec.origin else None
    text = path.read_text() if path and path.exists() else ""
    found = re.search(r"^cuda\b[^=]*= *['\"]([\d.]+)", text, re.MULTILINE)
    return found[1] if found else None


def pinned_nixl() -> str | None:
    pins = (re.fullmatch(r"nixl==(\S+)", line) for line in metadata.requires("kvrelay") or [])
    return next((pin[1] for pin in pins if pin), version("nixl"))


def nixl_versions() -> str:
    return ", ".join(f"{package} {version(package) or 'missing'}" for package in NIXL_PACKAGES)


def nixl_disagreement() -> str:
    """Empty if the three packages agree, and one of them suits torch."""
    if len({version(package) for package in NIXL_PACKAGES}) > 1 or not version("nixl"):
        return f"The three nixl packages must have one version, and have: {nixl_versions()}."
    cuda = torch_cuda()
    if cuda and f"nixl-cu{cuda.partition('.')[0]}" not in NIXL_PACKAGES:
        return (
            f"torch has CUDA {cuda}, and nixl is built for 12 and 13 only. Install another torch."
        )
    return ""


def cuda_mismatch(module: str, wanted: int) -> str:
    build = re.search(r"^nixl\w*_cu(\d+)", module)
    package, cuda = f"nixl-cu{build[1]}" if build else module, torch_cuda()
    has = f"has CUDA {cuda}" if cuda else "has no CUDA"
    text = f"{package} wants CUDA {wanted}, and torch {version('torch')} {has}."
    if cuda and cuda.partition(".")[0] == str(wanted):
        text += " They agree, so torch's CUDA libraries are missing or not on the loader's path."
    return f"{text} Installed: {nixl_versions()}." if module.startswith("nixl") else text


def reinstall(package: str) -> str:
    if package in ("", "kvrelay"):
        return package and "Install kvrelay again, which builds its kernels."
    pins = {package: version(package)}
    if package == "nixl":
        pins = dict.fromkeys(NIXL_PACKAGES, pinned_nixl())
    names = " ".join(f"{k}=={v.partition('+')[0]}" if v else k for k, v in pins.items())
    python = "{}.{}".format(*sys.version_info)
    # nixl's dependencies would bring in another torch.
    flags = "--force-reinstall --no-deps " if package == "nixl" or pins[package] else ""
    text = f"To install it afresh for this Python ({python}): pip install {flags}{names}"
    if package == "nixl":
        text += "\nColocated serving (--prefill-workers 0) does not need nixl."
    return text

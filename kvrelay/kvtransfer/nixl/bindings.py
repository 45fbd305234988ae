"""Loads NIXL's native module alone. Its Python packages import torch, which takes seconds."""

import functools
import importlib.machinery
import importlib.util
import sys
from typing import Any

from kvrelay.errors import StartError

_CUDA_MAJORS = ("13", "12")  # either build serves host memory


def usable_builds() -> list[str]:
    torch = sys.modules.get("torch")
    cuda = torch.version.cuda if torch else None
    return [f"nixl_cu{major}" for major in ([cuda.partition(".")[0]] if cuda else _CUDA_MAJORS)]


@functools.cache
def load_bindings() -> Any:
    failures = []
    for package in usable_builds():
        try:
            return _load(package)
        except ImportError as error:
            failures.append(f"{package.replace('_', '-')}: {error}")
    raise StartError(f"NIXL could not be imported ({'; '.join(failures)}).")


def _load(package: str) -> Any:
    name = f"{package}._bindings"
    if name not in sys.modules:
        parent = importlib.util.find_spec(package)
        spec = parent and importlib.machinery.PathFinder.find_spec(
            name, parent.submodule_search_locations
        )
        if spec is None or spec.loader is None:
            raise ImportError("it is not installed")
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]

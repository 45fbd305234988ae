"""Loads NIXL's native module without its Python packages, which spend seconds importing torch."""

import functools
import importlib.machinery
import importlib.util
import sys
from typing import Any

from kvrelay.errors import StartError

_BUILDS = ("nixl_cu13", "nixl_cu12")


def usable_builds() -> list[str]:
    """Returns the NIXL packages that this process can use, in the order in which to try them."""
    torch = sys.modules.get("torch")
    cuda_version = torch.version.cuda if torch else None
    if not cuda_version:
        return list(_BUILDS)  # Either build can move host memory.
    cuda_major = cuda_version.partition(".")[0]
    return [f"nixl_cu{cuda_major}"]


@functools.cache
def load_bindings() -> Any:
    """Returns the native module of the first usable build that loads."""
    failures = []
    for package in usable_builds():
        try:
            return _load_native_module(package)
        except ImportError as error:
            failures.append(f"{package.replace('_', '-')}: {error}")
    raise StartError(f"NIXL could not be imported ({'; '.join(failures)}).")


def _load_native_module(package: str) -> Any:
    """Imports the package's `_bindings` without running its `__init__.py`."""
    name = f"{package}._bindings"
    if name in sys.modules:
        return sys.modules[name]
    package_spec = importlib.util.find_spec(package)
    if package_spec is None:
        raise ImportError("it is not installed")
    spec = importlib.machinery.PathFinder.find_spec(name, package_spec.submodule_search_locations)
    if spec is None or spec.loader is None:
        raise ImportError("it is not installed")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
    return module

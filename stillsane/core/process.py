"""Process-wide settings for the CLI and the Action. Importing the package must not apply them."""

import atexit
import gc
import os
import sys
from contextlib import suppress

_DEFAULT_VARIABLES = {
    # The matrices are small, so extra BLAS threads only busy-wait on cores that the embedder needs.
    "OPENBLAS_NUM_THREADS": "1",
    # The search for plugins reads the metadata of every installed package.
    "PYDANTIC_DISABLE_PLUGINS": "1",
}
_added_names: set[str] = set()


def tune_process() -> None:
    """Set environment and garbage collector defaults. Must run before NumPy and pydantic are imported."""
    _added_names.update(_DEFAULT_VARIABLES.keys() - os.environ.keys())
    os.environ.update({name: _DEFAULT_VARIABLES[name] for name in _added_names})
    # A run creates few reference cycles, and the default threshold triggers many collections during imports.
    gc.set_threshold(1_000_000)
    # Skips the final collection at exit.
    atexit.register(gc.freeze)
    # httpx imports its optional command line, with click, rich and pygments, unless that import fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def release_free_memory() -> None:
    """Return freed heap memory to the system. Only glibc retains it, and only glibc has `malloc_trim`."""
    from ctypes import pythonapi

    with suppress(AttributeError):
        pythonapi.malloc_trim(0)


def get_user_environment() -> dict[str, str]:
    """Return the environment without the variables that `tune_process` added, for the user's programs."""
    return {name: value for name, value in os.environ.items() if name not in _added_names}

"""The layout of the state directory, and safe writes to it."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from stillsane.core.errors import StillsaneError
from stillsane.core.hashing import compute_digest

BASELINES = "baselines"
HISTORY_FILE = "history.sqlite"
RUNS = "runs"
# Files that are still being written, and the lock.
SCRATCH = ".scratch"
LOCK_TIMEOUT_S = 60
UNWRITABLE_FIX = "Set `history_dir` to a directory that is writable, has free space and outlasts the run."

IGNORE_RULES = f"""\
# Baselines belong in git, whatever else is ignored. The rest is local.
!/{BASELINES}/
!/{BASELINES}/**/
!/{BASELINES}/**/meta.json
!/{BASELINES}/**/samples.jsonl
!/{BASELINES}/*/_model/*.json
/{HISTORY_FILE}*
/{RUNS}/
/{SCRATCH}/
"""

_PLAIN_NAME = re.compile(r"[a-z0-9]([a-z0-9._-]{0,62}[a-z0-9])?")
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\..*)?")


class NewerFormatError(StillsaneError):
    def __init__(self, path: Path, format_version: int, max_format_version: int) -> None:
        super().__init__(
            f"{path} is in format {format_version}, "
            f"and this version of stillsane reads up to format {max_format_version}.",
            "Upgrade stillsane. The file was left as it is.",
        )


def build_unwritable_error(history_dir: Path, error: OSError) -> StillsaneError:
    return StillsaneError(f"{history_dir} cannot be written: {error.strerror}.", UNWRITABLE_FIX)


def list_stored_paths(state_dir: Path) -> list[Path]:
    return [state_dir / name for name in (BASELINES, HISTORY_FILE, RUNS)]


def is_state_dir(path: Path) -> bool:
    return (path / HISTORY_FILE).is_file() or (path / BASELINES).is_dir() or (path / RUNS).is_dir()


def create_state_dir(state_dir: Path) -> None:
    """Create the directory with a `.gitignore` that ignores everything but baselines."""
    state_dir.mkdir(parents=True, exist_ok=True)
    path = state_dir / ".gitignore"
    existing_rules = path.read_bytes() if path.exists() else b""
    if HISTORY_FILE.encode() not in existing_rules:
        with path.open("a", encoding="utf-8", newline="\n") as file:
            file.write(f"\n{IGNORE_RULES}" if existing_rules else f"{IGNORE_RULES}/.gitignore\n")


@contextmanager
def lock_state_dir(state_dir: Path) -> Iterator[Path]:
    """Hold the writer lock, and yield the scratch directory. Process exit releases the lock."""
    from filelock import FileLock, Timeout

    create_state_dir(state_dir)
    scratch = state_dir / SCRATCH
    scratch.mkdir(exist_ok=True)
    try:
        with FileLock(scratch / "lock", timeout=LOCK_TIMEOUT_S):
            yield scratch
    except Timeout:
        raise StillsaneError(
            f"Another stillsane process has held the lock on {state_dir} for {LOCK_TIMEOUT_S} s.",
            "Try again when it has finished.",
        ) from None


def to_directory_name(name: str) -> str:
    """Return a name that is valid on every file system, and unique under case and accent folding."""
    if _PLAIN_NAME.fullmatch(name) and not _WINDOWS_DEVICE.fullmatch(name):
        return name
    readable = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:40].strip("-")
    return f"{readable}+{compute_digest(name)}"


def to_json(value: object, *, indent: int | None = None) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, indent=indent)


def write_lines(path: Path, lines: Iterable[str]) -> None:
    """Write and fsync, so that a subsequent rename publishes a complete file."""
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(f"{line}\n" for line in lines)
        file.flush()
        os.fsync(file.fileno())


def validate_output_paths(outputs: Sequence[Path], inputs: Iterable[Path]) -> None:
    """Raise if an output repeats, is an input or is inside an input directory. Symlinks are resolved."""
    if not outputs:
        return
    input_identities = {_get_file_identity(path) for path in inputs}
    output_paths = set()
    for output in outputs:
        real_path = Path(os.path.realpath(output))
        if any(_get_file_identity(path) in input_identities for path in (real_path, *real_path.parents)):
            raise StillsaneError(
                f"The report would overwrite {output}, which stillsane reads.",
                "Give the report another path.",
            )
        if real_path in output_paths and not real_path.is_char_device():
            raise StillsaneError(f"Two reports would be written to {output}.", "Give each its own path.")
        output_paths.add(real_path)


def _get_file_identity(path: Path) -> object:
    """Return a value that is equal for two paths to one file, even on a case-insensitive file system."""
    try:
        stat_result = path.stat()
    except OSError:
        return os.path.realpath(path)
    return stat_result.st_dev, stat_result.st_ino

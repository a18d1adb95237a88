"""Writing files and folders so that nothing is overwritten and unfinished output never looks finished."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from aurora_jax.errors import UserError


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a path that is taken. Commands call this before any work."""
    if path.exists() and not overwrite:
        raise UserError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")
    if path.is_dir() and Path.cwd().is_relative_to(path.resolve()):
        raise UserError(f"Replacing {path} would delete the working folder. Name a new folder.")


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the right to write `path`. The operating system frees it if the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another run is writing {path}. Wait for it, or choose another name.") from None
    try:
        yield
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@contextlib.contextmanager
def staged(path: Path, overwrite: bool = False, resumable: bool = False) -> Iterator[Path]:
    """Yield `PATH.partial` to make a file or folder at, and rename it to `path` once the block succeeds.

    What `path` held stays until then. If `resumable`, the partial output outlives a failure and is handed
    to the next run as it is; otherwise it is removed.
    """
    check_free(path, overwrite)
    path = path.resolve()
    partial, replaced = (path.with_name(f"{path.name}.{suffix}") for suffix in ("partial", "replaced"))
    with exclusive(path):
        if not resumable:
            remove(partial)
        try:
            yield partial
        except BaseException:
            if not resumable:
                remove(partial)
            raise
        check_free(path, overwrite)
        if path.exists():
            remove(replaced)
            path.rename(replaced)
            partial.rename(path)
            remove(replaced)
        else:
            partial.rename(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

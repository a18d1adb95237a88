"""Writing files and folders so that nothing is overwritten and unfinished output never looks finished."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import filelock

from aurora_jax.errors import UserError

_NEARLY_FULL = 2**16


def check_free(path: Path, overwrite: bool) -> None:
    """Refuse a path that is taken. Commands call this before any work."""
    if path.exists() and not overwrite:
        raise UserError(f"{path} already exists. Choose another name, or pass --overwrite to replace it.")
    if path.is_dir() and Path.cwd().is_relative_to(path.resolve()):
        raise UserError(f"Replacing {path} would delete the working folder. Name a new folder.")


@contextlib.contextmanager
def noticing_full_disk(path: Path) -> Iterator[None]:
    """HDF5, TensorStore and Orbax each report a full disk in their own way, and some without naming it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        named = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
        if named or shutil.disk_usage(path.parent).free <= _NEARLY_FULL:
            cause = f"The disk filled up while writing {path}"
        elif os.strerror(errno.EFBIG) in str(error):
            cause = f"A file of {path} passed the largest size allowed there (ulimit -f)"
        elif "NetCDF: HDF error" in str(error):
            cause = f"HDF5 failed while writing {path}, as it does at a quota or a limit on a file's size"
        else:
            raise
        raise UserError(
            f"{cause}. What was finished before is intact. Make room or choose another place, and run the "
            "command again."
        ) from error


@contextlib.contextmanager
def exclusive(path: Path) -> Iterator[None]:
    """Hold the right to write `path`. The operating system frees it if the process is killed."""
    lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise UserError(f"Another run is writing {path}. Wait for it, or choose another name.") from None
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error
    try:
        with noticing_full_disk(path):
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
    partial, replaced = path.with_name(f"{path.name}.partial"), path.with_name(f".{path.name}.replaced")
    with exclusive(path):
        if replaced.exists() and partial.exists() and not path.exists():
            partial.rename(path)  # An earlier run was killed between the two moves below.
        remove(replaced)
        check_free(path, overwrite)
        if not resumable:
            remove(partial)
        try:
            with noticing_full_disk(path):  # Before the removal frees it.
                yield partial
        except BaseException:
            if not resumable:
                remove(partial)
            raise
        check_free(path, overwrite)
        if path.is_dir() or (path.exists() and partial.is_dir()):  # Only a file is replaced in one move.
            path.rename(replaced)
            partial.rename(path)
            remove(replaced)
        else:
            partial.replace(path)


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)

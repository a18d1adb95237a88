"""How a command ends when a mistake or an accident stops it: one message, a status, and no traceback."""

import _thread
import atexit
import errno
import gc
import re
import sys
import threading
from collections.abc import Callable

from aurora_jax.errors import UserError

_NO_ROOM = "Free some space or choose another place, and run the command again."
_NO_RIGHT = "Check its permissions, or choose another place."
_FIXES = {errno.ENOSPC: _NO_ROOM, errno.EDQUOT: _NO_ROOM, errno.EROFS: _NO_RIGHT, errno.EACCES: _NO_RIGHT}


def reporting_errors(work: Callable[[], int | None], to_save_memory: str = "") -> int:
    """Run a command and give its exit status.

    Args:
        to_save_memory: a sentence on which of its options need less.
    """
    usual_hook = sys.unraisablehook

    def hook(event: "sys.UnraisableHookArgs") -> None:
        """Python drops a Ctrl-C that lands in a finaliser or in JAX's garbage collection callback."""
        if event.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()
        else:
            usual_hook(event)

    sys.unraisablehook = hook
    atexit.register(gc.freeze)  # Collecting JAX's objects on the way out takes over half a second.
    try:
        return work() or 0
    except (Exception, KeyboardInterrupt) as error:
        if _comes_of_ctrl_c(error):
            print("Interrupted.", file=sys.stderr)
            return 130
        if (message := _explained(error, to_save_memory)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        return 1
    finally:
        if sys.unraisablehook is hook:  # Otherwise it is silencing the writes that a failure abandoned.
            sys.unraisablehook = usual_hook


def _comes_of_ctrl_c(error: BaseException | None) -> bool:
    """One that lands while an extension is being imported arrives as an ImportError."""
    return isinstance(error, KeyboardInterrupt) or bool(
        error and _comes_of_ctrl_c(error.__cause__ or error.__context__)
    )


def _explained(error: BaseException, to_save_memory: str) -> str | None:
    """None for a fault of the program, whose traceback is wanted."""
    if isinstance(error, UserError):
        return str(error)
    if isinstance(error, OSError):
        if error.errno not in _FIXES:
            return str(error)
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}. {_FIXES[error.errno]}"
    # XLA's errors share one or two types, and tell their kind in words.
    if isinstance(error, MemoryError) or re.search(
        "(RESOURCE_EXHAUSTED|INTERNAL):.*[Oo]ut of memory", str(error)
    ):
        detail = str(error).partition("\n")[0][:200].rstrip(".") or "no more could be allocated"
        return f"There is too little memory ({detail}). {to_save_memory}".rstrip()
    return None

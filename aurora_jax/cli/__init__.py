"""The `aurora-jax` command.

Each public module here is one command: its docstring is the help, `add_arguments(parser)` declares the
arguments and `run(arguments)` does the work. `run` imports the library, so that `--help` answers at once.
"""

import _thread
import argparse
import importlib
import pkgutil
import sys
import threading
from collections.abc import Callable, Sequence

from aurora_jax.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="aurora-jax", description="Run and verify Aurora weather models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in (module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"):
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=str(module.__doc__).split("\n")[0], description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    return reporting_errors(lambda: arguments.run(arguments))


def reporting_errors(work: Callable[[], int | None]) -> int:
    """Run a command and give its exit status. Mistakes and accidents get a message, not a traceback."""
    usual_hook = sys.unraisablehook

    def hook(event: "sys.UnraisableHookArgs") -> None:
        """Python drops a Ctrl-C that lands in a finaliser or in JAX's garbage collection callback."""
        if event.exc_type is KeyboardInterrupt:
            threading.Timer(0.05, _thread.interrupt_main).start()
        else:
            usual_hook(event)

    sys.unraisablehook = hook
    try:
        return work() or 0
    except (UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
    finally:
        sys.unraisablehook = usual_hook

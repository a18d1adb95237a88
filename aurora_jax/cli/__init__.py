"""The `aurora-jax` command.

Each public module here is one command: its docstring is the help, `add_arguments(parser)` declares the
arguments and `run(arguments)` does the work. `run` imports the library, so that `--help` answers at once.
`TO_SAVE_MEMORY`, if there is one, is what to tell a user whose memory ran out.
"""

import argparse
import importlib
import importlib.metadata
import pkgutil
from collections.abc import Sequence

from aurora_jax.accidents import reporting_errors

_TRAINING = "To train, run python -m experiments.stage2 --help. The other stages are beside it."


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="aurora-jax", description="Run and verify Aurora and Swift weather models.", epilog=_TRAINING
    )
    parser.add_argument("--version", action="version", version=importlib.metadata.version("aurora-jax"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name in (module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"):
        module = importlib.import_module(f"{__name__}.{name}")
        command = commands.add_parser(
            name, help=str(module.__doc__).split("\n")[0], description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run, to_save_memory=getattr(module, "TO_SAVE_MEMORY", ""))
    arguments = parser.parse_args(argv)
    return reporting_errors(lambda: arguments.run(arguments), arguments.to_save_memory)

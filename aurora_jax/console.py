"""What commands say while they work. It all goes to standard error, and users' text is never markup."""

from rich import progress
from rich.console import Console

_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(message: str) -> None:
    _console.print(message)


def progress_bar(disable: bool = False) -> progress.Progress:
    """A bar with the count and the time left, to use as a context manager."""
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        console=_console,
        disable=disable,
    )

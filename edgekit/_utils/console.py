"""The consoles of commands: results go to standard output, and messages to standard error."""

from collections.abc import Iterable, Iterator

from rich.console import Console

# Markup and emoji codes are disabled, because file names may contain brackets and colons.
stdout_console = Console(markup=False, highlight=False, emoji=False)
if not stdout_console.is_terminal:
    stdout_console.width = 200  # Do not wrap tables that go to a file or a pipe.
stderr_console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track_progress[Item](
    items: Iterable[Item], total: int | None, description: str
) -> Iterator[Item]:
    """Yield `items`, with a progress bar if standard error is a terminal.

    Args:
        items: The items. A bar that starts during their iteration is shown below this one.
        total: Their number, or None if it is unknown.
        description: The bar's label, as plain text.
    """
    if not stderr_console.is_terminal:
        yield from items
        return
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    # The spinner and the elapsed time keep updating during one slow item.
    label = TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), label, *Progress.get_default_columns()[1:], TimeElapsedColumn()
    with Progress(*columns, console=stderr_console, transient=True) as progress:
        yield from progress.track(items, total, description=description)


def print_error(error: BaseException) -> None:
    """Print the message of `error` to standard error."""
    stderr_console.print(f"Error: {error}", style="red")

"""Tables, percentages and progress, as `bench` and `eval` both show them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .terminal import console, note, text

NO_DATA = "no data"


class Table(NamedTuple):
    """`numeric` columns are set to the right, and the `strong` row stands out."""

    title: str
    head: Sequence[str]
    rows: Sequence[Sequence[str]]
    numeric: Sequence[int] = ()
    strong: int | None = None


def show(table: Table) -> None:
    from rich import box
    from rich.table import Table as Grid

    grid = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1))
    for number, name in enumerate(table.head):
        right = number in table.numeric
        grid.add_column(name, justify="right" if right else "left", no_wrap=right, overflow="fold")
    for number, row in enumerate(table.rows):
        cells = [text(cell, "red" if cell.startswith(("NO:", "WORSE")) else "") for cell in row]
        grid.add_row(*cells, style="bold" if number == table.strong else "")
    console().print(text(f"\n{table.title}", "bold", lines=True), grid, sep="\n")


def percent(value: float | None) -> str:
    if value is None:
        return NO_DATA
    # One mistake in thousands must not be rounded away.
    return f"{min(max(value, 0.001), 0.999) if 0 < value < 1 else value:.1%}"


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step: a bar on a terminal, and a line a tenth in a log."""
    from rich.progress import MofNCompleteColumn, Progress

    screen = console(stderr=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal)
    task = bar.add_task(title, total=total)

    def advance() -> None:
        bar.advance(task)
        done = int(bar.tasks[0].completed)
        if bar.disable and done * 10 // total > (done - 1) * 10 // total:
            note(f"{title}: {done} of {total}")

    with bar:
        yield advance

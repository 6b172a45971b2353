"""Progress bars, which are disabled until an application such as the CLI calls `show_progress`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
_is_enabled = False
_MAX_ESTIMATE_S = 1e9  # keeps the date valid for a file that declares an absurd duration


def show_progress() -> None:
    global _is_enabled
    _is_enabled = True


def is_progress_visible() -> bool:
    return _is_enabled and console.is_terminal


def _make_progress(*last_columns: ProgressColumn) -> Progress:
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn(), *last_columns
    return Progress(*columns, console=console, transient=True, disable=not is_progress_visible(), redirect_stdout=False)


@contextmanager
def track_progress(label: str, total: float | None) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a callback that takes the amount completed. `total` is None if unknown."""
    with _make_progress(TimeRemainingColumn()) as progress:
        task = progress.add_task(label, total=total)
        yield lambda completed: progress.update(task, completed=completed)


@contextmanager
def track_footage(label: str) -> Iterator[Callable[[float, float], None]]:
    """Show the footage left and the finishing time. The callback takes the completed and total seconds of footage."""
    with _make_progress(_FootageColumn()) as progress:
        task = progress.add_task(label, total=None)
        yield lambda completed_s, total_s: progress.update(task, completed=completed_s, total=total_s or None)


class _FootageColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        if not task.total:
            return Text()
        return Text(format_footage_left(task.completed, task.total, task.elapsed or 0, datetime.now()))


def format_footage_left(completed_s: float, total_s: float, elapsed_s: float, now: datetime) -> str:
    """Describe the footage left, and when it will be done at the mean speed of the `elapsed_s` before `now`."""
    remaining_s = max(total_s - completed_s, 0)
    text = f"{timedelta(seconds=round(min(remaining_s, _MAX_ESTIMATE_S)))} of footage left"
    if completed_s < 1:
        return text
    finish = now + timedelta(seconds=min(remaining_s * elapsed_s / completed_s, _MAX_ESTIMATE_S))
    return f"{text}, done at {finish:%H:%M}" + ("" if finish.date() == now.date() else f" on {finish:%Y-%m-%d}")

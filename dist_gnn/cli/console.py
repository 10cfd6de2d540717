"""Results on stdout; progress and warnings on stderr."""

import json
import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

_LOG_SECONDS = 30  # between progress lines, where there is no terminal


class _Console(logging.Handler):
    """A bar on a terminal, and plain lines in a log."""

    def __init__(self) -> None:
        super().__init__()
        self._bar: Any = None
        self._last_line = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        text, progress = record.getMessage(), getattr(record, "progress", None)
        if progress and sys.stderr.isatty():
            self._draw(text, *progress)
        elif not progress or record.created - self._last_line > _LOG_SECONDS:
            self._last_line = record.created
            text = f"{text}: {progress[0]:,} of {progress[1]:,}" if progress else text
            print(
                f"warning: {text}" if record.levelno >= logging.WARNING else text, file=sys.stderr, flush=True
            )

    def _draw(self, text: str, done: int, total: int) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task(text)
            self._bar.start()
        if done <= self._bar.tasks[0].completed:
            self._bar.reset(self._task)
        self._bar.update(self._task, description=text, completed=done, total=total)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()


@contextmanager
def showing_progress() -> Iterator[None]:
    log, handler = logging.getLogger("dist_gnn"), _Console()
    level, log.propagate = log.level, False
    log.setLevel(logging.DEBUG)
    log.addHandler(handler)
    try:
        with redirect_stdout(sys.stderr):  # Ray prints its notices there
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = True
        handler.close()


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value[:20])) + (", …" if len(value) > 20 else "")
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else f"{value:,}" if type(value) is int else str(value)


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  " + "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)))


def show(facts: dict[str, Any], as_json: bool = False) -> None:
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    facts = facts | ({"epochs": len(facts["epochs"])} if "epochs" in facts else {})
    facts |= {"classes": list(map(str, facts["classes"]))} if "classes" in facts else {}
    per_class, confusion = facts.pop("per_class", None), facts.pop("confusion", None)
    for warning in facts.pop("warnings", ()):
        print(f"warning: {warning}", file=sys.stderr)
    for name, value in facts.items():
        print(f"{name.replace('_', ' '):<{max(map(len, facts))}}  {_text(value)}")
    if per_class:
        print()
        _print_table(
            [
                list(per_class[0]),
                *([str(row.pop("class")), *map(_text, row.values())] for row in per_class[:50]),
            ]
        )
        if len(per_class) > 50:
            print("  … --json has the rest")
    if confusion and len(confusion) <= 20:
        print("\nconfusion (rows are true classes, columns predicted)")
        names = facts["classes"]
        _print_table(
            [["", *names], *([name, *map(str, row)] for name, row in zip(names, confusion, strict=True))]
        )

"""Printing results on stdout, and progress and warnings on stderr. A fact is one item of a result's dict."""

import json
import logging
import sys
import textwrap
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.progress import Progress
from rich.table import Column, Table

from dist_gnn.errors import UserError
from dist_gnn.events import Advanced, listening

_LOG_SECONDS = 30  # between progress lines, where there is no terminal
_MOST_ROWS = 50  # the most rows printed of a table
_MOST_ITEMS = 20  # the most items printed of a list, and the most classes in a printed confusion matrix
_TABLES = (  # the facts that are lists of rows, in the order that they are printed
    "differences",
    "types",
    "relations",
    "times",
    "examples",
    "per_class",
    "top",
    "neighbours",
    "columns",
    "trials",
    "helped",
    "layouts",
)


class _Console(logging.Handler):
    """Prints messages. Progress is a bar on a terminal, and an occasional line in a log."""

    def __init__(self) -> None:
        super().__init__()
        self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._task = self._bar.add_task("")
        self._printed_at = 0.0

    def _print(self, line: str) -> None:
        self._printed_at = time.monotonic()
        print(line, file=sys.stderr, flush=True)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        self._print(f"warning: {text}" if record.levelno >= logging.WARNING else text)

    def advance(self, event: Advanced) -> None:
        if sys.stderr.isatty() or self._bar.live.is_started:
            if event.done <= self._bar.tasks[0].completed:
                self._bar.reset(self._task)
            self._bar.update(self._task, description=event.activity, completed=event.done, total=event.total)
            self._bar.start()
        elif time.monotonic() - self._printed_at > _LOG_SECONDS:
            self._print(f"{event.activity}: {event.done:,} of {event.total:,}")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


@contextmanager
def showing_progress() -> Iterator[None]:
    """During the block, prints messages and progress on stderr, and keeps stdout for the result."""
    log = logging.getLogger("dist_gnn")
    console = _Console()
    level = log.level
    log.propagate = False
    log.setLevel(logging.INFO)
    log.addHandler(console)
    try:
        with listening(console.advance), redirect_stdout(sys.stderr):  # Ray prints notices on stdout
            yield
    finally:
        log.removeHandler(console)
        log.setLevel(level)
        log.propagate = True
        console.close()


def _text(value: Any) -> str:
    """A fact's value for people to read."""
    if isinstance(value, dict):
        return ", ".join(f"{key} {_text(inner)}" for key, inner in value.items())
    if isinstance(value, list):
        return ", ".join(map(_text, value[:_MOST_ITEMS])) + (", …" if len(value) > _MOST_ITEMS else "")
    if isinstance(value, float):
        return f"{value:.4f}"
    if value is None:
        return "-"
    return f"{value:,}" if type(value) is int else str(value)


def _interval(ends: list[float] | None) -> str:
    return " to ".join(map(_text, ends)) if ends else _text(None)


def _difference_rows(differences: dict[str, dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        {
            "the model": row["outcome"],
            "other": name,
            "score": row["score"],
            "difference": row["difference"],
            "95% interval": _interval(row["interval"]),
        }
        for name, row in differences.items()
    ]


def _print_table(headers: list[str], rows: Iterable[list[str]]) -> None:
    table = Table(*(Column(header, justify="right") for header in headers), box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*row)
    # Users' labels are neither read as markup nor wrapped.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def show(facts: dict[str, Any], as_json: bool = False) -> None:
    """Prints a command's result: as JSON, or as a line for each fact and then its tables."""
    if as_json:
        print(json.dumps(facts, indent=1))
        return
    facts = dict(facts)
    if "epochs" in facts:
        facts["epochs"] = len(facts["epochs"])
    facts |= {name: str(facts[name]) for name in ("id", "label") if name in facts}  # as the user wrote them
    if not facts.get("classes"):
        facts.pop("classes", None)
    else:
        facts["classes"] = list(map(str, facts["classes"]))
    if "interval" in facts:
        facts["interval"] = _interval(facts["interval"])
    facts["differences"] = _difference_rows(facts.get("differences", {}))
    tables = [facts.pop(name, None) for name in _TABLES]
    confusion = facts.pop("confusion", None)
    restarts = enumerate(facts.pop("restart_causes", ()), 1)
    failures = {f"restart {number}": failure for number, failure in restarts}
    if "failure" in facts:
        failures["stopped"] = facts.pop("failure")
    for warning in facts.pop("warnings", ()):
        print(f"warning: {warning}", file=sys.stderr)
    for name, value in facts.items():
        title = name if ":" in name else name.replace("_", " ")  # a user's metric keeps its name
        print(f"{title:<{max(map(len, facts))}}  {_text(value)}")
    for name, failure in failures.items():
        print(f"\n{name}, at {failure['time'][:19]} UTC: {failure['cause']}")
        print(textwrap.indent(failure["traceback"], "  "))
    for rows in filter(None, tables):
        print()
        cells = (list(row.values()) for row in rows[:_MOST_ROWS])
        _print_table(list(rows[0]), ([str(name), *map(_text, values)] for name, *values in cells))
        if len(rows) > _MOST_ROWS:
            print("  … --json has the rest")
    if confusion and len(confusion) <= _MOST_ITEMS:
        print("\nconfusion (rows are true classes, columns predicted)")
        names = facts["classes"]
        _print_table(
            ["", *names], ([name, *map(str, row)] for name, row in zip(names, confusion, strict=True))
        )


def _print_machine(machine: dict[str, Any]) -> None:
    lines = {"CPUs": machine["cpus"]}
    if "versions" in machine:
        scratch = machine["scratch"]
        lines |= {
            "GPUs": ", ".join(machine["gpus"]) or "none",
            "versions": ", ".join(
                f"{name} {release or 'missing'}" for name, release in machine["versions"].items()
            ),
            "DGL": "a CUDA build" if machine["dgl_cuda"] else "not a CUDA build",
            "scratch": scratch and f"{scratch['free_bytes'] / 1e9:,.1f} GB free in {scratch['folder']}",
        }
        lines |= {name: machine[name] for name in ("graph", "output") if name in machine}
    print(machine["address"])
    for name, value in lines.items():
        print(f"  {name:<9} {'FAILED' if value is None else value}")


def show_readiness(readiness: dict[str, Any], as_json: bool) -> None:
    """Prints the result of `check`. Raises a `UserError` if the cluster has problems."""
    if as_json:
        print(json.dumps(readiness, indent=1))
    else:
        for machine in readiness["machines"]:
            _print_machine(machine)
        if trial := readiness["trial"]:
            print(
                f"{trial['workers']} worker(s) on {trial['machines']} machine(s) trained on "
                f"{trial['device'].upper()}. Their losses are within {trial['loss_difference']:.1e} "
                "of one CPU process's."
            )
            print(f"  {'tried':<12} {', '.join(trial['tried'])}")
            for name, rate in trial["rates"].items():
                verb, _, unit = name.rpartition("_")
                amount = f"{rate / 1e9:.2f} GB" if unit == "bytes" else f"{rate / 1e6:.1f}M {unit}"
                print(f"  {verb.replace('_', '-'):<12} {amount} a second")
            if trial["device"] == "cuda" and trial["workers"] > trial["machines"]:
                print(f"  {'GPU memory':<12} {'is' if trial['pools_gpus'] else 'cannot be'} pooled")
        if not readiness["problems"]:
            print("Ready.")
    sys.stdout.flush()
    for warning in readiness["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)
    if readiness["problems"]:
        raise UserError("\n- ".join(["The cluster is not ready.", *readiness["problems"]]))

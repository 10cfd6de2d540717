"""Small charts as SVG or HTML. Every piece of text passes through `tag`, which escapes it."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

import numpy as np

COLOURS = [
    "#0072b2",
    "#e69f00",
    "#009e73",
    "#cc79a7",
    "#56b4e9",
    "#d55e00",
    "#7a5195",
    "#8c8c00",
    "#444444",
    "#b0b0b0",
]
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _PAD = 460, 270, 56, 30, 12


class Markup(str):
    """Text that is already HTML."""


def tag(name: str, *content: object, **attributes: object) -> Markup:
    given = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"' for key, value in attributes.items()
    )
    inner = "".join(part if isinstance(part, Markup) else escape(str(part)) for part in content)
    return Markup(f"<{name}{given}>{inner}</{name}>")


def _colour(place: int) -> str:
    return COLOURS[place % len(COLOURS)]


def figure(title: str, body: Markup, names: Iterable[object] = ()) -> Markup:
    keys = (
        tag("span", tag("i", style=f"background:{_colour(place)}"), name) for place, name in enumerate(names)
    )
    return tag("figure", tag("figcaption", title), body, tag("p", *keys, class_="legend"))


def table(heads: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    """A cell that is markup brings its own `td`."""
    body = (
        tag("tr", tag("th", first), *(c if isinstance(c, Markup) else tag("td", c) for c in rest))
        for first, *rest in rows
    )
    return tag("div", tag("table", tag("tr", *(tag("th", head) for head in heads)), *body), class_="wide")


def plot(title: str, series: Mapping[str, Sequence[Sequence[float]]], lines: bool) -> Markup:
    """Curves over epochs, or points without axes."""
    everything = np.array([point for points in series.values() for point in points] or [(0, 0)], float)
    low, span = everything.min(0), np.where(np.ptp(everything, 0) > 0, np.ptp(everything, 0), 1)
    left = _LEFT if lines else _PAD

    def placed(x: float, y: float) -> tuple[float, float]:
        across, up = ((x, y) - low) / span
        return round(left + across * (_WIDTH - left - _PAD), 1), round(
            _PAD + (1 - up) * (_HEIGHT - _BOTTOM - _PAD), 1
        )

    marks = []
    for x, y in np.linspace(low, low + span, 5) if lines else ():
        across, up = placed(round(x), y)
        marks += [tag("line", x1=left, x2=_WIDTH - _PAD, y1=up, y2=up, stroke="#e4e4e4")]
        marks += [tag("text", f"{y:.3g}", x=left - 6, y=up + 4, text_anchor="end")]
        marks += [tag("text", round(x), x=across, y=_HEIGHT - 10, text_anchor="middle")]
    for place, points in enumerate(series.values()):
        spots, colour = [placed(*point) for point in points], _colour(place)
        if lines and len(spots) > 1:
            marks.append(
                tag(
                    "polyline",
                    points=" ".join(f"{x},{y}" for x, y in spots),
                    fill="none",
                    stroke=colour,
                    stroke_width=2,
                )
            )
        else:
            marks += [tag("circle", cx=x, cy=y, r=2.5, fill=colour, opacity=0.7) for x, y in spots]
    return figure(
        title, tag("svg", *marks, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title), series
    )


def shares(title: str, rows: Mapping[str, Mapping[str, float]]) -> Markup:
    """A bar of seconds for each row, on one scale."""
    longest, bars = max(sum(parts.values()) for parts in rows.values()) or 1, []
    for name, parts in rows.items():
        pieces = (
            tag(
                "i",
                title=f"{part}: {seconds:.2f} s",
                style=f"width:{seconds / longest:.1%};background:{_colour(place)}",
            )
            for place, (part, seconds) in enumerate(parts.items())
        )
        bars += [tag("p", f"{name}: {sum(parts.values()):.1f} s"), tag("div", *pieces, class_="bar")]
    return figure(title, tag("div", *bars), next(iter(rows.values())))


def confusion(classes: Sequence[object], matrix: Sequence[Sequence[int]]) -> Markup:
    def cell(count: int, total: int) -> Markup:
        return tag("td", count, style=f"background:rgba(0,114,178,{0.6 * count / max(total, 1):.2f})")

    rows = (
        [name, *(cell(count, sum(counts)) for count in counts)]
        for name, counts in zip(classes, matrix, strict=True)
    )
    return figure(
        "Test confusion: true classes down, predicted across",
        tag("div", table(["", *classes], rows), class_="matrix"),
    )

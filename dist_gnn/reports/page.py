"""One self-contained HTML page about some runs."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.columns import TEST
from dist_gnn.config import flatten
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.inference import jobs
from dist_gnn.reports.charts import COLOURS, Markup, confusion, plot, shares, table, tag
from dist_gnn.reports.summary import describe_run
from dist_gnn.run.model_spec import ModelSpec
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.splits import KeyOrder
from dist_gnn.workers.worker import Worker, local_device

_POINTS, _MAX_CLASSES = 1000, 50
_SHOWN = ("status", "task", "metric", "val", "test", "best_epoch", "workers", "machines", "restarts")
_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; color: #222; max-width: 1000px; margin: 2em auto; padding: 1em }
section { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(100%, 420px), 1fr)); gap: 1.5em }
figure { margin: 1em 0; min-width: 0; max-width: 560px }
figcaption { font-weight: 600; margin-bottom: .5em }
p { margin: .4em 0 }
svg text { font-size: 12px; fill: #555 }
table { border-collapse: collapse }
td, th { padding: .2em .7em; text-align: right; border-bottom: 1px solid #e4e4e4 }
th:first-child { text-align: left }
.matrix { font-size: 13px }
.matrix td, .matrix th { padding: .25em .4em }
.matrix tr:first-child th { writing-mode: vertical-rl }
.wide { overflow-x: auto }
.bar { display: flex; height: 20px }
.legend span { display: inline-block; margin-right: 1em }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
"""


def _embedding_plot(job: jobs.Job, worker: Worker) -> Markup:
    stored = job.shard_spec.stored
    nodes = np.sort(KeyOrder.of(stored).spread(_POINTS))
    batches = (
        rows.filter(np.isin(rows["node"].to_numpy(), nodes)) for rows in stored.scan("nodes", ["label"])
    )
    labels = pa.Table.from_batches(batches)["label"]
    with (
        job.inference(worker, None, hidden=True) as inference,
        inference.reading(torch.from_numpy(nodes)) as read,
    ):
        hidden = read(torch.from_numpy(nodes))[-1].numpy()
    left, sizes, _ = np.linalg.svd(hidden - hidden.mean(0), full_matrices=False)
    points = np.pad(left * sizes, [(0, 0), (0, 1)])[:, :2]
    names = [
        "unlabelled" if label is None else "nodes" if isinstance(label, float) else str(label)
        for label in labels.to_pylist()
    ]
    common = sorted(name for name, _ in Counter(names).most_common(len(COLOURS) - 1))
    series = {name: points[np.array(names) == name].tolist() for name in common}
    series |= {"all others": rest} if (rest := points[~np.isin(names, common)].tolist()) else {}
    return plot(f"Last hidden layer of {len(nodes):,} nodes: two principal components", series, lines=False)


def _model_figures(run: Location) -> list[Markup]:
    try:
        job, worker = (
            jobs.Job.open(run.uri, None, None, predicting=False),
            Worker(Scratch(), local_device("auto")),
        )
        if job.shard_spec.stored.manifest.fingerprint != job.saved.model_spec.fingerprint:
            changed = (
                f"The graph {job.shard_spec.stored.location} has changed since this run was trained on it"
            )
            return [tag("p", f"{changed}, so the figures that need it are left out.")]
        scores = jobs.evaluate(job, [TEST], None, worker)
        has_matrix = 0 < len(scores.get("confusion", ())) <= _MAX_CLASSES
        return [
            *([confusion(scores["classes"], scores["confusion"])] if has_matrix else []),
            _embedding_plot(job, worker),
        ]
    except UserError as error:  # no model yet, or no graph here
        return [tag("p", error)]


def _cell(value: Any) -> str:
    return "–" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def render(runs: Sequence[Location]) -> str:
    distinct = len({run.name for run in runs}) == len(runs)
    named = {run.name if distinct else str(run).partition("?")[0]: run for run in runs}
    settings = [flatten(ModelSpec.read(run).config.model_dump()) for run in named.values()]
    facts = {name: describe_run(run) for name, run in named.items()}
    differing = [
        key
        for key in settings[0]
        if key not in ("output", "task") and len({str(s[key]) for s in settings}) > 1
    ]
    rows = [[key.replace("_", " "), *(_cell(about.get(key)) for about in facts.values())] for key in _SHOWN]
    rows += [
        [key, *(_cell(each[key]) for each in settings)] for key in dict.fromkeys(["model.name", *differing])
    ]

    def curves(key: str) -> dict[str, list[tuple[float, float]]]:
        return {
            name: [(e["epoch"], e[key]) for e in about["epochs"] if e[key] is not None]
            for name, about in facts.items()
        }

    over_epochs = partial(plot, lines=True)
    body = [
        tag("h1", "dist-gnn report"),
        table(["", *named], rows),
        tag(
            "section",
            over_epochs("Training loss by epoch", curves("loss")),
            over_epochs("Validation score by epoch", curves("val")),
        ),
        shares("Where the training time went", {name: about["seconds"] for name, about in facts.items()}),
    ]
    for name, run in named.items():
        body += [tag("h2", name), tag("section", *_model_figures(run))]
    head = Markup('<meta charset="utf-8"><meta name="viewport" content="width=device-width">')
    page = (
        tag("head", head, tag("title", "dist-gnn report"), tag("style", Markup(_STYLE))),
        tag("body", *body),
    )
    return "<!doctype html>" + tag("html", *page, lang="en")

"""One self-contained HTML page about some runs. `page.html` lays it out."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader

from dist_gnn.columns import TEST
from dist_gnn.config import flatten
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.inference import jobs
from dist_gnn.reports.charts import COLOURS, Chart, curves, scatter
from dist_gnn.reports.summary import describe_run
from dist_gnn.run.model_spec import ModelSpec
from dist_gnn.store.keys import KeyOrder
from dist_gnn.store.scratch import Scratch
from dist_gnn.store.splits import labelled_nodes
from dist_gnn.workers.worker import Worker, local_device

_POINTS = 1000
_MAX_CLASSES = 50
_SHOWN = ("status", "task", "metric", "val", "test", "best_epoch", "workers", "machines", "restarts")


def _legend_name(label: object) -> str:
    return "unlabelled" if label is None else "nodes" if isinstance(label, float) else str(label)


def _embedding_chart(job: jobs.Job, worker: Worker) -> Chart:
    stored = job.shard_spec.stored
    nodes = torch.from_numpy(np.sort(KeyOrder.of(stored, stored.target.node_type).spread(_POINTS)))
    with job.inference(worker, None, embeddings=True) as inference, inference.computed(nodes) as outputs:
        embeddings = outputs.outputs_of(nodes).embeddings.cpu().numpy()
    left, sizes, _ = np.linalg.svd(embeddings - embeddings.mean(0), full_matrices=False)
    points = np.pad(left * sizes, [(0, 0), (0, 1)])[:, :2]
    batches = (labels.filter(np.isin(rows["node"], nodes)) for rows, labels, _ in labelled_nodes(stored, []))
    names = [_legend_name(label) for labels in batches for label in labels.to_pylist()]
    common = sorted(name for name, _ in Counter(names).most_common(len(COLOURS) - 1))
    series = {name: points[np.array(names) == name] for name in common}
    if len(rest := points[~np.isin(names, common)]):
        series["all others"] = rest
    return scatter(f"Last hidden layer of {len(nodes):,} nodes: two principal components", series)


def _model_figures(run: Location) -> dict[str, Any]:
    """`embeddings`, and `classes` with their `confusion`; or else the `problem` that prevents them."""
    try:
        job = jobs.Job.open(run.uri).with_labels().for_scoring()
        stored = job.shard_spec.stored
        if stored.manifest.fingerprint != job.saved.model_spec.fingerprint:
            raise UserError(
                f"The graph {stored.location} has changed since this run was trained on it, "
                "so the figures that need it are left out."
            )
        worker = Worker(Scratch(), local_device("auto"))
        scores = jobs.evaluate(job, [TEST], None, worker)
        figures = {"embeddings": _embedding_chart(job, worker)}
        if 0 < len(scores.get("confusion", ())) <= _MAX_CLASSES:
            figures |= {name: scores[name] for name in ("classes", "confusion")}
        return figures
    except UserError as error:  # such as no model yet, or no graph here
        return {"problem": str(error)}


def _cell(value: Any) -> str:
    return "–" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)


def _comparison(facts: list[dict[str, Any]], settings: list[dict[str, Any]]) -> dict[str, list[str]]:
    """The runs' results, their models, and the settings in which they differ."""
    rows = {key.replace("_", " "): [_cell(about.get(key)) for about in facts] for key in _SHOWN}
    differing = [key for key in settings[0] if len({str(each[key]) for each in settings}) > 1]
    for key in ["model.name", *differing]:
        if key not in ("output", "task"):
            rows[key] = [_cell(each[key]) for each in settings]
    return rows


def _by_epoch(epochs: list[dict[str, Any]], key: str) -> np.ndarray:
    return np.reshape([(entry["epoch"], entry[key]) for entry in epochs if entry[key] is not None], (-1, 2))


def render(runs: Sequence[Location]) -> str:
    distinct = len({run.name for run in runs}) == len(runs)
    named = {run.name if distinct else str(run).partition("?")[0]: run for run in runs}
    settings = [flatten(ModelSpec.read(run).config.model_dump()) for run in named.values()]
    facts = {name: describe_run(run) for name, run in named.items()}
    titles = {"loss": "Training loss by epoch", "val": "Validation score by epoch"}
    seconds = {name: about["seconds"] for name, about in facts.items()}
    environment = Environment(loader=PackageLoader("dist_gnn.reports", ""), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        colours=COLOURS,
        rows=_comparison(list(facts.values()), settings),
        by_epoch=[
            curves(title, {name: _by_epoch(about["epochs"], key) for name, about in facts.items()})
            for key, title in titles.items()
        ],
        seconds=seconds,
        longest=max(sum(parts.values()) for parts in seconds.values()) or 1,
        models={name: _model_figures(run) for name, run in named.items()},
    )

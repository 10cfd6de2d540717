"""One self-contained HTML page about some runs. `page.html` lays it out."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from jinja2 import Environment, PackageLoader

from dist_gnn.config import flatten
from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.examples.splits import labelled_nodes
from dist_gnn.loader.worker import Worker, local_device
from dist_gnn.prediction.inference import Inference
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.scoring import score, scored_network
from dist_gnn.reports.baselines.comparison import beside_baselines
from dist_gnn.reports.charts import COLOURS, Chart, calibration, curves, precision_recall, scatter
from dist_gnn.reports.summary import describe_run
from dist_gnn.run.folder import read_run
from dist_gnn.run.saved import SavedModel
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.indexes.keys import sample_of_nodes
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import TEST
from dist_gnn.tasks.objectives.classes import Classes
from dist_gnn.tasks.objectives.objective import LOWER_IS_BETTER

_POINTS = 1000
_MAX_CLASSES = 50
_SHOWN = ("status", "task", "metric", "val", "test", "best_epoch", "workers", "machines", "restarts")


def _legend_name(label: object) -> str:
    if label is None:
        return "unlabelled"
    return "nodes" if isinstance(label, float) else str(label)


def _embedding_chart(inference: Inference) -> Chart:
    """A scatter plot of some nodes' embeddings, coloured by their labels."""
    stored = inference.hosted.shard_spec.stored
    nodes = torch.from_numpy(np.sort(sample_of_nodes(stored, stored.target.node_type, _POINTS)))
    with replace(inference, embeddings=True).computed(nodes) as outputs:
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


def _test_figures(inference: Inference) -> dict[str, Any]:
    """The test split's scores, baselines and `charts`."""
    task = inference.network.task
    stored = inference.hosted.shard_spec.stored
    examples = task.scored_examples(stored, range(stored.manifest.size), [TEST])
    if not len(examples):
        return {"charts": []}
    charts = []
    with scored_network(inference, examples) as model:
        scores = score(inference, model, examples, [TEST], ranking_baselines=True, interval=True)
        if isinstance(task.objective, Classes):
            outputs = model.outputs(examples)
            charts.append(calibration(task.objective, outputs, examples.targets))
            charts.append(precision_recall(task.objective, outputs, examples.targets))
    if len(scores.get("confusion", ())) > _MAX_CLASSES:
        del scores["confusion"]
    return scores | beside_baselines(inference, examples, [TEST], scores) | {"charts": charts}


def _model_figures(run: Location) -> dict[str, Any]:
    """The test scores with their baselines, and `charts`; or else the `problem` that prevents them."""
    try:
        saved = SavedModel.read(run)
        stored = StoredGraph(saved.graph_location(), version=saved.model_spec.graph_version)
        predictor = Predictor.on_graph(saved, stored).with_labels().for_scoring()
        if stored.manifest.fingerprint != predictor.saved.model_spec.fingerprint:
            raise UserError(
                f"The graph {stored.location} has changed since this run was trained on it, "
                "so the figures that need it are left out."
            )
        if saved.model_spec.config.train.refit:
            raise UserError(
                "With train.refit the kept model has seen the test labels, so it has no test figures."
            )
        with predictor.hosted(Worker(Scratch(), local_device("auto"))) as inference:
            figures = _test_figures(inference)
            return figures | {"charts": [*figures["charts"], _embedding_chart(inference)]}
    except UserError as error:  # such as no model yet, or no graph here
        return {"problem": str(error)}


def _cell(value: Any) -> str:
    if value is None:
        return "–"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _interval(ends: list[float] | None) -> str:
    return " to ".join(map(_cell, ends)) if ends else _cell(None)


def _best(facts: dict[str, dict[str, Any]], specs: Sequence[ModelSpec]) -> set[str]:
    """The best run by validation score, in each group of runs with the same graph, target and metric."""
    groups = defaultdict[object, dict[str, float]](dict)
    for (name, about), spec in zip(facts.items(), specs, strict=True):
        target = spec.target_type, spec.target_relation, spec.labels_fingerprint
        if about["val"] is not None:
            sign = -1 if about["metric"] in LOWER_IS_BETTER else 1
            groups[spec.fingerprint, target, about["task"], about["metric"]][name] = sign * about["val"]
    return {max(group, key=group.__getitem__) for group in groups.values() if len(group) > 1}


def _comparison(
    facts: list[dict[str, Any]], settings: list[dict[str, Any]], models: list[dict[str, Any]]
) -> dict[str, list[str]]:
    """The runs' results, their models, and the settings in which they differ."""
    rows = {key.replace("_", " "): [_cell(about.get(key)) for about in facts] for key in _SHOWN}
    rows["95% interval of test"] = [_interval(model.get("interval")) for model in models]
    for name in sorted({name for model in models for name in model.get("baselines", ())}):
        rows[f"test of the baseline: {name}"] = [
            _cell(model.get("baselines", {}).get(name)) for model in models
        ]
    if any("calibration_error" in model for model in models):
        rows["calibration error"] = [_cell(model.get("calibration_error")) for model in models]
    differing = [key for key in settings[0] if len({str(config[key]) for config in settings}) > 1]
    for key in ["model.name", *differing]:
        if key not in ("output", "task"):
            rows[key] = [_cell(config[key]) for config in settings]
    return rows


def _by_epoch(epochs: list[dict[str, Any]], key: str) -> np.ndarray:
    """The points (epoch, value) of one figure of the epochs' log."""
    return np.reshape([(entry["epoch"], entry[key]) for entry in epochs if entry[key] is not None], (-1, 2))


def render(runs: Sequence[Location]) -> str:
    """The page about these runs, as HTML."""
    distinct = len({run.name for run in runs}) == len(runs)
    named = {run.name if distinct else str(run).partition("?")[0]: run for run in runs}
    specs = [read_run(run, ModelSpec.read) for run in named.values()]
    settings = [flatten(spec.config.model_dump()) for spec in specs]
    models = {name: _model_figures(run) for name, run in named.items()}
    facts = {name: describe_run(run) for name, run in named.items()}
    titles = {"loss": "Training loss by epoch", "val": "Validation score by epoch"}
    seconds = {name: about["seconds"] for name, about in facts.items()}
    environment = Environment(loader=PackageLoader("dist_gnn.reports", ""), autoescape=True, trim_blocks=True)
    return environment.get_template("page.html").render(
        colours=COLOURS,
        cell=_cell,
        interval=_interval,
        rows=_comparison(list(facts.values()), settings, list(models.values())),
        best=_best(facts, specs),
        by_epoch=[
            curves(title, {name: _by_epoch(about["epochs"], key) for name, about in facts.items()})
            for key, title in titles.items()
        ],
        seconds=seconds,
        longest=max(sum(parts.values()) for parts in seconds.values()) or 1,
        models=models,
        warnings={name: spec.warnings for name, spec in zip(named, specs, strict=True)},
    )

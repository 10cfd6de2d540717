"""`train.init_from`: the weights that a new run takes over from another."""

import logging

from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.models.probe import agree
from dist_gnn.run.provenance import check_code
from dist_gnn.run.saved import SavedModel
from dist_gnn.run.spec import CALIBRATION, ModelSpec, Network

log = logging.getLogger("dist_gnn")

_VECTORS = "model.id_embeddings.vectors"
_WHOLE_MODEL_SETTINGS = {
    *("name", "format", "feature_bits", "number_bins", "edge_features", "edge_weights"),
    *("embeddings", "embedding_width", "label_inputs", "degree_inputs", "windows"),
}


def _architecture(model_spec: ModelSpec) -> dict[str, object]:
    if model_spec.config.model.format:
        return model_spec.config.model.model_dump(include=_WHOLE_MODEL_SETTINGS)
    return model_spec.config.model.model_dump(
        exclude={"dropout", "input_dropout", "max_embeddings", "repeats"}
    )


def _head(model_spec: ModelSpec) -> tuple[object, ...]:
    """All that gives the last layer and the task's weights their meaning."""
    target = model_spec.target_type, model_spec.target_relation
    widths = [encoder and encoder.width for encoder in model_spec.edge_encoders]
    return model_spec.config.task, target, model_spec.labels.classes, model_spec.labels.scores_pairs, widths


def _reordered_vectors(source: SavedModel, model_spec: ModelSpec) -> Tensor:
    """The source's id embeddings, in the new run's order. An id that is new starts at zero."""

    def keys(spec: ModelSpec) -> list[tuple[int, str]]:
        return [(node_type, key) for node_type, ids in enumerate(spec.embedded_ids) for key in ids or ()]

    rows = {key: row for row, key in enumerate(keys(source.model_spec), 1)}
    return source.weights[_VECTORS][[0, *(rows.get(key, 0) for key in keys(model_spec))]]


def _last_layer(network: Network) -> list[str]:
    """The prefixes of the names of the last layer's weights."""
    if network.model.stack:
        last = len(network.model.stack) - 1
        return [f"model.layers.{last}.", f"model.joints.{last}."]
    # A whole model's layers are unknown, so take every weight that has a row for each output.
    weights = network.model.named_parameters("model")
    return [name for name, weight in weights if weight.shape[:1] == (network.task.width,)]


def inherited_weights(source: SavedModel, model_spec: ModelSpec) -> dict[str, Tensor]:
    """The source's weights that fit the new run. Another task or other classes get a new last layer."""
    theirs = _architecture(source.model_spec)
    ours = _architecture(model_spec)
    if differing := [f"model.{key}={theirs[key]}" for key in ours if ours[key] != theirs[key]]:
        raise UserError(f"train.init_from needs the same model as {source.run}. Set {' '.join(differing)}.")
    check_code(source.model_spec, source.run)
    weights = {name: tensor for name, tensor in source.weights.items() if name not in CALIBRATION}
    if model_spec.embedded_ids:
        weights[_VECTORS] = _reordered_vectors(source, model_spec)
    if _head(source.model_spec) == _head(model_spec):
        # Arguments may be written in several ways, so compare what the two models compute.
        if model_spec.config.model.format and not agree(
            source.model_spec.probe_answer or [], model_spec.probe_answer or []
        ):
            raise UserError(
                f"train.init_from needs the same model as {source.run}, whose model.args are "
                f"{source.model_spec.config.model.args}. These arguments or fanouts compute something else."
            )
        return weights
    log.warning(
        "The task or the classes differ from those of %s, so the last layer starts afresh.", source.run
    )
    network = model_spec.build()
    last = _last_layer(network)
    fresh = network.state_dict()
    return {
        name: tensor
        for name, tensor in weights.items()
        if not name.startswith(("task.", *last))
        if name in fresh and tensor.shape == fresh[name].shape
    }

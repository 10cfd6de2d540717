"""Refusing a graph on which a run's answers would be wrong: one with other types, columns, times or edges."""

from collections.abc import Iterable

from dist_gnn.errors import UserError, listed
from dist_gnn.loader.examples.queries.query import model_inputs
from dist_gnn.loader.features.encoder import Encoder
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.reader import StoredGraph
from dist_gnn.tables.schema.definition import Feature, Relation, Schema, plain


def _described(feature: Feature) -> str:
    text = f"a {feature.kind} of width {feature.width}"
    if feature.text_model:
        text += f", from {feature.text_model} at {feature.revision}"
    if feature.known_at:
        text += f", known at {feature.known_at.removeprefix('x_')}"
    return text


def _check_columns(stored: StoredGraph, whose: str, encoder: Encoder, features: Iterable[Feature]) -> None:
    in_model = {plain(feature.name): _described(feature) for feature in encoder.features}
    in_graph = {plain(feature.name): _described(feature) for feature in features}
    if differing := sorted(name for name in in_model | in_graph if in_model.get(name) != in_graph.get(name)):
        name = differing[0]
        raise UserError(
            f"{stored.location} has other feature columns{whose} than the model: {listed(differing)}. "
            f"{name!r} is {in_graph.get(name, 'missing')} in the graph and "
            f"{in_model.get(name, 'missing')} in the model. Partition the graph with the same columns."
        )


def _described_times(schema: Schema | None) -> str:
    if not schema or not schema.time:
        return "no times"
    tables = [table for table in schema.tables if not (isinstance(table, Relation) and table.is_link)]
    names = [table.name for table in tables if "time" in table.roles.names]
    return f"{schema.time}s as the times of {', '.join(names)}"


def _edge_rules(relation: Relation) -> dict[str, str]:
    return {
        "direction": relation.direction,
        "edge weights": "given" if "weight" in relation.roles.names else "none",
        "--merge": relation.merge,
    }


def check_edge_rules(trained_on: Schema, stored: StoredGraph) -> None:
    """Refuse a graph whose edges have another direction, weights or merging than those of training."""
    for trained_relation, relation in zip(trained_on.relations, stored.manifest.relations, strict=True):
        in_training, in_graph = _edge_rules(trained_relation), _edge_rules(relation)
        differences = [
            f"{rule} is {in_graph[rule]!r} there, and was {in_training[rule]!r} in training"
            for rule in in_training
            if in_training[rule] != in_graph[rule]
        ]
        if differences:
            whose = "edges" if stored.manifest.is_plain else f"edges of {relation.name}"
            raise UserError(
                f"The {whose} in {stored.location} were partitioned differently from the run's: "
                f"{'; '.join(differences)}. Partition the graph with the same flags, "
                "or train a new run on this graph."
            )


def check_graph(model_spec: ModelSpec, stored: StoredGraph) -> None:
    """Refuse a graph whose types, relations, times or feature columns are not the model's."""
    manifest = stored.manifest
    in_model = {*model_spec.encoders, *map(str, model_spec.relations)}
    in_graph = {*manifest.type_names, *map(str, manifest.relations)}
    if in_model != in_graph and not (manifest.is_plain and model_spec.metagraph.is_plain):
        raise UserError(
            f"{stored.location} has other types or relations than the model. Only the model has "
            f"{listed(sorted(in_model - in_graph)) or 'none'}, and only the graph "
            f"{listed(sorted(in_graph - in_model)) or 'none'}. Partition the graph with the same schema."
        )
    if _described_times(model_spec.tables) != _described_times(manifest):
        raise UserError(
            f"{stored.location} has {_described_times(manifest)}, but the model's graph had "
            f"{_described_times(model_spec.tables)}. Partition the graph with the same columns of times."
        )
    query = model_spec.query(stored)
    for node_type, encoder in enumerate(model_spec.encoders.values()):
        whose = "" if manifest.is_plain else f" for {manifest.type_names[node_type]}"
        _check_columns(stored, whose, encoder, model_inputs(manifest, node_type, query))
    for edge_encoder, relation in zip(model_spec.edge_encoders, manifest.relations, strict=True):
        if edge_encoder:
            whose = " for edges" if manifest.is_plain else f" for {relation.name}"
            _check_columns(stored, whose, edge_encoder, relation.roles.features)

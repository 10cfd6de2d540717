"""A user's whole `torch.nn.Module`, called on batches in PyG's or DGL's format."""

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError, suggestion
from dist_gnn.kernels.narrow import widened
from dist_gnn.kernels.records import TypedRows, map_tables
from dist_gnn.loader.formats.dgl import dgl_blocks
from dist_gnn.loader.formats.layout import Layout, typed_rows
from dist_gnn.loader.formats.pyg import pyg_data
from dist_gnn.loader.graph import Inputs
from dist_gnn.loader.sampler import MiniBatch
from dist_gnn.models.base import NodeModel, NodeOutputs
from dist_gnn.models.bins import type_maps
from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.models.importing import import_model_class
from dist_gnn.models.layer import Shape

EDGE_SETTINGS = {"edge_weight": "edge_weights", "edge_attr": "edge_features"}  # which switch each off
_TENSOR = "@tensor"  # in `model.args`, {"@tensor": [1, 2]} stands for torch.tensor([1, 2])


def edge_argument(config: ModelConfig, attribute: str) -> str | None:
    """The name under which a PyG model's `forward` takes `edge_weight` or `edge_attr`, if it can use them."""
    if config.format != "pyg" or not getattr(config, EDGE_SETTINGS[attribute]):
        return None
    model_class = import_model_class(config.name)
    # PyG's ready-made models name both in `forward`, and say here which of them their layers take.
    supports = getattr(model_class, f"supports_{attribute}", None)
    if supports is False or (supports and attribute == "edge_attr" and not config.args.get("edge_dim")):
        return None
    parameters = inspect.signature(model_class.forward).parameters
    return next((name for name in (attribute, f"{attribute}_dict") if name in parameters), None)


def reads_edge_features(config: ModelConfig) -> bool:
    """Whether a whole model's batches carry the edges' features. DGL's blocks always do."""
    return config.format == "dgl" or edge_argument(config, "edge_attr") is not None


def _described(value: Any) -> str:
    """A short description of an argument or a result, with shapes in place of values."""
    if isinstance(value, Tensor):
        return f"tensor{tuple(value.shape)}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{key!r}: {_described(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value))}]"
    return repr(value) if isinstance(value, str | int | float | None) else type(value).__name__


def _constructor_arguments(config: ModelConfig, shape: Shape, layout: Layout) -> dict[str, Any]:
    """`model.args`, with the graph's values in place of `@inputs` and the like."""
    metadata = list(layout.node_types), layout.edge_types
    inputs = dict(zip(layout.node_types, shape.type_inputs or [shape.inputs], strict=True))
    placeholders = {
        "@inputs": inputs if layout.is_typed else shape.inputs,
        "@outputs": shape.outputs,
        "@metadata": metadata,
        "@edge_inputs": layout.edge_widths,
    }
    metadata_as_json = [metadata[0], list(map(list, metadata[1]))]

    def resolved(value: Any) -> Any:
        if value == metadata_as_json:  # JSON made lists of its tuples
            return metadata
        if isinstance(value, dict):
            if _TENSOR in value:
                return torch.tensor(value[_TENSOR])
            return {key: resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(resolved, value))
        if isinstance(value, str) and value.startswith("@"):
            if value not in placeholders:
                raise UserError(f"model.args has the unknown {value!r}. {suggestion(value, placeholders)}")
            return placeholders[value]
        return value

    return {name: resolved(value) for name, value in config.args.items()}


class WholeModel(NodeModel):
    """The module's layers are unknown, so its outputs also serve as its embeddings."""

    def __init__(self, config: ModelConfig, shape: Shape, layout: Layout, hops: int) -> None:
        super().__init__()
        self.hops = hops
        self.input_width = shape.inputs
        self.expands_once = config.format == "pyg"
        self.id_embeddings = IdEmbeddings(shape.ids, config.embedding_width) if config.embeddings else None
        self._name = config.name
        self._layout = layout
        self._outputs = shape.outputs
        self._edge_arguments = {
            name: attribute for attribute in EDGE_SETTINGS if (name := edge_argument(config, attribute))
        }
        model_class = import_model_class(config.name)
        widths = (shape.type_inputs or (shape.inputs,)) if shape.bins else ()
        self.type_maps = type_maps(widths, config.hidden, shape.bins)
        if widths:  # the module gets the numbers' embeddings
            shape = shape._replace(inputs=config.hidden, type_inputs=(config.hidden,) * len(widths))
        arguments = _constructor_arguments(config, shape, layout)
        try:
            self.module: nn.Module = model_class(**arguments)
        except Exception as error:
            shown = ", ".join(f"{name}={_described(value)}" for name, value in arguments.items())
            raise UserError(
                f"We called {model_class.__name__}({shown}), and it raised {type(error).__name__}: {error}. "
                "Check model.args."
            ) from error

    @cached_property
    def widest(self) -> int:
        """A guess at the most values that the module holds for one edge, from the shapes of its weights."""
        sides = [max(weight.shape[-2:], default=1) for weight in self.module.parameters()]
        return max([self.input_width, *sides])

    def _features(self, inputs: Inputs) -> Tensor | TypedRows:
        if not self.type_maps:
            return widened(inputs)
        return map_tables(widened(inputs), lambda rows, node_type: self.type_maps[node_type](rows))

    def _arguments(
        self, features: Tensor | TypedRows, batch: MiniBatch
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The positional and the keyword arguments of the module's `forward`, each by name."""
        layout = self._layout
        if not self.expands_once:
            blocks = dgl_blocks(batch, features, layout)
            if layout.is_typed:
                return {
                    "blocks": blocks,
                    "x": dict(zip(layout.node_types, typed_rows(features).tables, strict=True)),
                }, {}
            return {"blocks": blocks, "x": features}, {}
        data = pyg_data(batch, features, layout)
        if not layout.is_typed:
            keywords = {name: data[key] for name, key in self._edge_arguments.items() if key in data}
            return {"x": data.x, "edge_index": data.edge_index}, keywords
        keywords = {name: data.collect(key) for name, key in self._edge_arguments.items() if key in data}
        return {"x_dict": data.x_dict, "edge_index_dict": data.edge_index_dict}, keywords

    def described_call(self, inputs: Inputs, batch: MiniBatch) -> str:
        """The call that `from_inputs` makes, for an error message."""
        positional, keywords = self._arguments(self._features(inputs), batch)
        call = ", ".join([*positional, *(f"{name}={name}" for name in keywords)])
        values = "; ".join(
            f"{name} is {_described(value)}" for name, value in (positional | keywords).items()
        )
        return f"model({call}), where {values}"

    def _checked(self, result: Any, seeds: int, total: int) -> Tensor:
        """The seeds' rows of a result for `total` nodes, of which the seeds are the first."""
        if not isinstance(result, Tensor):
            raise UserError(f"{self._name} returned {_described(result)}. Return only the tensor of outputs.")
        if result.dim() == 1 and self._outputs == 1:
            result = result[:, None]
        if result.shape not in ((seeds, self._outputs), (total, self._outputs)):
            rows = total if self.expands_once else seeds
            raise UserError(
                f"{self._name} returned {_described(result)}, but this run needs a row for each node and "
                f"{self._outputs} columns: tensor{(rows, self._outputs)}. In model.args, give its "
                "last width as '@outputs'. Give one of sampling.fanouts for each layer."
            )
        return result[:seeds]

    def _seed_outputs(self, result: Any, features: Tensor | TypedRows, batch: MiniBatch) -> Tensor:
        """A row for each seed. With several types, the result is a dict, or one type's tensor."""
        if not self._layout.is_typed:
            return self._checked(result, len(batch.seeds), len(batch.sources))
        rows = typed_rows(features)
        seeds = rows[: len(batch.seeds)]
        counts = torch.bincount(seeds.types, minlength=len(rows.tables)).tolist()
        tables = []
        for name, count, table in zip(self._layout.node_types, counts, rows.tables, strict=True):
            if not count:
                tables.append(table.new_zeros(0, self._outputs))
            elif isinstance(result, Mapping) and name in result:
                tables.append(self._checked(result[name], count, len(table)))
            elif count == len(seeds):
                tables.append(self._checked(result, count, len(table)))
            else:
                raise UserError(
                    f"{self._name} returned {_described(result)}. Return a dict that has {name!r}."
                )
        return TypedRows(tables, seeds.types, seeds.index).padded()

    def from_inputs(self, inputs: Inputs, batch: MiniBatch, with_embeddings: bool = False) -> NodeOutputs:
        if len(batch.blocks) != self.hops:
            raise UserError(f"{self._name} takes {self.hops} hops, so give it {self.hops} fanouts.")
        if len(batch.seeds):
            features = self._features(inputs)
            positional, keywords = self._arguments(features, batch)
            result = self.module(*positional.values(), **keywords)
            outputs = self._seed_outputs(result, features, batch).index_select(0, batch.places)
        else:
            outputs = torch.zeros(0, self._outputs, device=batch.seeds.device)
        return NodeOutputs(outputs, outputs if with_embeddings else outputs[:, :0])

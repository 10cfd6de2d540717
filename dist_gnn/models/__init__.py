"""One layer per file. A new model is one more line below."""

from importlib import import_module

from dist_gnn.config import ModelConfig
from dist_gnn.errors import UserError, suggestion
from dist_gnn.models.embeddings import IdEmbeddings
from dist_gnn.models.layer import Dense, Layer, Shape
from dist_gnn.models.stack import Model
from dist_gnn.tables.schema.definition import Metagraph

LAYERS = {
    "chebnet": "layers.chebnet.ChebNet",
    "dcnn": "layers.diffusion.DCNN",
    "dgc": "layers.diffusion.DGC",
    "fixed_point": "layers.fixed_point.FixedPoint",
    "gat": "layers.gat.GAT",
    "gcn": "layers.gcn.GCN",
    "gin": "layers.gin.GIN",
    "graphsage": "layers.graphsage.GraphSAGE",
    "monet": "layers.monet.MoNet",
    "mpnn": "layers.mpnn.MPNN",
    "nn4g": "layers.nn4g.NN4G",
    "polynomial": "layers.polynomial.Polynomial",
    "spatial": "layers.spatial.Spatial",
    "spectral": "layers.spectral.Spectral",
}


def layer_type(name: str) -> type[Layer]:
    if name not in LAYERS and ":" not in name:
        raise UserError(f"Unknown model.name {name!r}. {suggestion(name, LAYERS)}")
    module, _, title = LAYERS.get(name, "custom.UsersLayer").rpartition(".")
    return getattr(import_module(f"{__name__}.{module}"), title)


def build_model(config: ModelConfig, shape: Shape) -> Model:
    """GraphSAGE tells relations apart. Other models see their union, and each type mapped to one width."""
    layer = layer_type(config.name)
    is_relational = config.name == "graphsage" and (shape.metagraph is not None or config.edge_inputs)
    if is_relational:
        layer = import_module(f"{__name__}.layers.relational").RelationalSAGE
    mapped = shape.type_inputs
    if is_relational and not (config.residual or config.gate):  # these add the input, so it needs one width
        mapped = ()
    if config.residual == "identity":
        mapped = mapped or (shape.inputs,)
    if mapped:
        shape = shape._replace(inputs=config.hidden, type_inputs=())
    embeddings = IdEmbeddings(shape.ids, config.embedding_width) if config.embeddings else None
    if config.dense_layers:
        hidden = Shape(config.hidden, config.hidden, last=False)
        layers = layer.stack(shape._replace(outputs=config.hidden, last=False), config)
        first = hidden._replace(inputs=config.hidden + layers[-1].shape.inputs * layers[-1].passes_input)
        shapes = [first, *[hidden] * (config.dense_layers - 1)]
        layers += [
            Dense(each, config)
            for each in (*shapes[:-1], shapes[-1]._replace(outputs=shape.outputs, last=True))
        ]
    else:
        layers = layer.stack(shape, config)
    return Model(
        layers,
        config,
        mapped,
        embeddings,
        shape.has_extras,
        shape.is_timed * len((shape.metagraph or Metagraph()).edge_types),
    )

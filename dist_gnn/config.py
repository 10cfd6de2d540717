"""The settings of a run. Each is declared once, here, with its type, default and description."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
)

from dist_gnn.errors import UserError, suggestion


def _fanout(value: int) -> int:
    if value < 1 and value != -1:
        raise ValueError("a fanout is a positive number, or -1 for all neighbours")
    return value


def _as_json(value: Any) -> Any:
    """Arguments as JSON can hold them. A tensor becomes {"@tensor": its values}, and a tuple a list."""
    if isinstance(value, Mapping):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "tolist"):
        return {"@tensor": value.tolist()} if hasattr(value, "requires_grad") else value.tolist()
    if not isinstance(value, str | int | float | None):
        raise ValueError(
            f"a run cannot store a {type(value).__name__}. Give a name, or make it in your class"
        )
    return value


Fanout = Annotated[int, Field(lt=2**31), AfterValidator(_fanout)]
Fanouts = list[Fanout] | Fanout
Time = Annotated[str, BeforeValidator(str)]  # YAML makes dates and numbers of them


def _with_numbers(value: Any) -> Any:
    """The value with numbers in place of text such as `1e-8`, which YAML reads as text for lack of a dot."""
    if isinstance(value, dict):
        return {name: _with_numbers(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    is_number = isinstance(value, str) and re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d{1,2}", value)
    return float(value) if is_number else value


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


Arguments = Annotated[dict[str, JsonValue], BeforeValidator(_as_json), AfterValidator(_with_numbers)]


class ModelConfig(Section):
    name: str = "graphsage"
    """The model: see [Models and tasks](models.md)."""
    format: Literal["pyg", "dgl"] | None = None
    """For a [model of your own](own-models.md), named as `module:Class`: whose batches it takes."""
    args: Arguments = {}
    """That model's keyword arguments. `@inputs`, `@outputs` and `@metadata` stand for the graph's values."""
    hidden: int = Field(default=256, ge=1)
    """Width of the hidden layers."""
    layers: int = Field(default=2, ge=1)
    """Number of layers."""
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """Dropout between layers."""
    input_dropout: float = Field(default=0.0, ge=0, lt=1)
    """Dropout on the features."""
    residual: bool | Literal["identity"] = False
    """Add each layer's input to its output, through a linear map where their widths differ. `identity` is
    for deep stacks: it maps the features to `hidden` first, and adds the input after ReLU and dropout."""
    gate: bool = False
    """The same, but mix the two by a learned gate."""
    layer_norm: bool = False
    """LayerNorm between layers."""
    aggregator: Literal["mean", "max", "pool", "lstm"] = "mean"
    """`graphsage`: how neighbours are combined."""
    norm: Literal["symmetric", "mean", "none", "learned"] = "symmetric"
    """`gcn` and `spatial`: how a sum of neighbours is scaled. Only `spatial` has `learned`."""
    order: int = Field(default=2, ge=0)
    """`chebnet`, `polynomial`, `dcnn` and `dgc`: the highest power. A layer spends this many hops."""
    lambda_max: Annotated[float, Field(gt=0)] | Literal["auto"] = 2.0
    """`chebnet`: the Laplacian's largest eigenvalue, or `auto` to compute it from the training view."""
    heads: int = Field(default=4, ge=1)
    """`gat`: attention heads, which share `hidden`. `monet`: Gaussian kernels."""
    tolerance: float = Field(default=0.05, gt=0, lt=1)
    """`fixed_point`: iterate until no value of the state can move this much."""
    max_hops: int = Field(default=4, ge=1)
    """`fixed_point`: the limit on iterations."""
    eigenvectors: int = Field(default=128, ge=1)
    """`spectral`: how many of the lowest are kept."""
    feature_bits: Literal[32, 16, 8] | None = None
    """Round the nodes' features to [this many bits](training.md#narrow-features), in training and in
    prediction. Unset, it is 16 for a graph that was partitioned in float16, and otherwise 32."""
    number_bins: Annotated[int, Field(ge=2, le=256)] | Literal[False] = False
    """Embed each number column and each window by [this many of its quantiles](models.md#numbers)."""
    edge_features: bool = True
    """Give the edges' `features` to `mpnn`, to a model of your own and to edge classification."""
    edge_weights: bool = True
    """Give the edges' weights to a PyG model of your own, if its `forward` names `edge_weight`."""
    edge_inputs: bool = False
    """`graphsage`: make the edges' features part of the messages."""
    embeddings: bool | Literal["auto"] | list[str] = False
    """Learn a vector for each id of these node types, or of all. `auto` is all, but where repeats are
    recommended it is only the types without features."""
    embedding_width: int = Field(default=64, ge=1)
    """The width of those vectors."""
    max_embeddings: int = Field(default=1_000_000, ge=1, le=10_000_000)
    """The most ids of a type that get one. The best-connected come first."""
    label_inputs: bool = False
    """Tasks on nodes: make the training nodes' labels features."""
    degree_inputs: bool | Literal["scaled"] = False
    """Make log(1 + degree) a feature, for each relation. `scaled` also
    [makes up](models.md#ids-labels-and-degrees-as-inputs) for the edges that inductive training hides."""
    windows: list[Time] | Literal["auto", False] = False
    """With time: give each node [counts, sums and means](time.md#windows) of its neighbours over windows
    of these lengths, such as `[7 days, 28 days]`. `auto` picks them from the data."""
    repeats: bool | Literal["auto"] = "auto"
    """[Recommend](recommendations.md#repeats) a source's earlier destinations again, and score them by their
    history. `auto` does so if over a twentieth of the training edges repeat an earlier pair."""
    dense_layers: int = Field(default=0, ge=0, le=16)
    """Further layers at the end, which read no neighbours."""
    readout: Literal["sum", "mean", "max"] = "mean"
    """Graph tasks: how a graph's nodes are combined."""
    clusters: int = Field(default=0, ge=0, le=1000)
    """The `embedding` task: also group the embeddings into this many clusters, by k-means."""


class SamplingConfig(Section):
    fanouts: Fanouts | None = None
    """Neighbours drawn per hop, from the seeds outward. One number serves every hop and -1 takes all.
    The default is 15, 10, 5, 5, … for as many hops as the model has."""
    exact_outer: bool = False
    """Take all neighbours in the first layer's hops, whatever `fanouts` says of them, if those hops can be
    [precomputed](training.md#an-exact-outermost-hop). Otherwise they are sampled as usual."""
    eval_fanouts: Fanouts | None = None
    """Fanouts for the validation after each epoch. Unset, they are `fanouts`, but a ranking without time
    takes all. The final scores, the temperature and the threshold use the neighbours that `predict` uses."""
    method: Literal["neighbour", "labor", "latest"] = "neighbour"
    """`labor` makes the nodes of a hop prefer the same neighbours, so fewer are read. With [time](time.md),
    `latest` draws the most recent ones."""
    cache: float = Field(default=0.2, ge=0)
    """Other machines' nodes kept locally, as a fraction of a machine's own."""

    @property
    def prediction_fanouts(self) -> Fanouts | None:
        """All neighbours, unless the model was trained on the latest ones, whose number is a part of it."""
        return self.fanouts if self.method == "latest" else -1


class TrainConfig(Section):
    epochs: int = Field(default=20, ge=1)
    """Passes over the training examples."""
    batch_size: int = Field(default=1024, ge=1)
    """Examples a step, over all workers together."""
    lr: float = Field(default=0.01, gt=0)
    """The learning rate."""
    optimizer: str | None = None
    """A class of optimiser, such as `torch.optim:AdamW`. Unset, it is Adam."""
    optimizer_args: Arguments = {}
    """The optimiser's keyword arguments, besides the learning rate."""
    clip: Annotated[float, Field(gt=0)] | None = None
    """The largest norm of a step's gradient."""
    loss: str | None = None
    """A function `module:name` from outputs and labels to one loss for each example."""
    schedule: Literal["constant", "plateau", "cosine"] = "constant"
    """`plateau` halves the learning rate [whenever validation stalls](training.md#when-training-stops).
    `cosine` lowers it towards 0 over `epochs`."""
    weight_decay: Annotated[float, Field(ge=0)] | Literal["auto"] = 0.0
    """The optimiser's weight decay. `auto` shrinks it as the training examples grow in number."""
    patience: Annotated[int, Field(ge=1)] | Literal["auto"] | None = None
    """Epochs without a better validation score before stopping. `auto` waits longer for short epochs."""
    averaging: float = Field(default=0.0, ge=0, lt=1)
    """Score and keep a moving average of the weights, which decays by this factor at each step. With 0.99,
    validation scores jump less from epoch to epoch."""
    refit: bool = False
    """Score as usual, and then [train the kept model again](tuning.md#refit) on all labelled examples."""
    metric: str | None = None
    """The score that picks the best model: a name, or a function `module:name`. Each task has its default.
    `auto` is ROC AUC for two classes, recall@20 for links with the `ranking` loss, and otherwise that
    default."""
    class_weights: Literal["balanced"] | list[Annotated[float, Field(gt=0)]] | None = None
    """Weights of the classes in the loss, in their sorted order. `balanced` offsets their rarity."""
    calibrate: bool = False
    """Classification: after training, fit a temperature to the validation set."""
    threshold: Annotated[float, Field(gt=0, lt=1)] | Literal["auto"] | None = None
    """With two classes: the probability from which the second is predicted. `auto` takes the one with
    the best F1 on the validation set. Unset, the likelier class is predicted."""
    negatives: int = Field(default=1, ge=1)
    """Link prediction and `embedding`: negative samples for each edge. For
    [recommendations](recommendations.md#training), a step's sources share at least 100."""
    link_loss: Literal["binary", "ranking"] = "binary"
    """The same tasks: judge each pair alone, or an edge against its negative samples by a softmax."""
    inductive: bool | Literal["auto"] = "auto"
    """Hide validation and test nodes or graphs, with their edges, from training. `auto` hides and scores
    [only some of them](models.md#what-training-sees) if too few edges would be left."""
    split_times: tuple[Time, Time] | None = None
    """With time: the first time of the validation examples, and that of the test examples."""
    every: Time | None = None
    """With a `query`: the time between examples, such as `7 days`. Unset, it is the query's window."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """Precision of the training steps. Weights and scoring stay in fp32. So do the steps, with a notice, on
    hardware without bf16. On a GPU, `fp32` steps use [TF32](training.md#gpus)."""
    init_from: str | None = None
    """Another run, whose best model and feature encoder this one starts from."""


class ClusterConfig(Section):
    workers: Annotated[int, Field(ge=0)] | tuple[int, int] = 2
    """Number of workers. 0 trains in this process, without Ray; `[min, max]` is elastic."""
    gpus: Literal["auto", 0, 1] = "auto"
    """GPUs per worker. `auto` follows the cluster's `DIST_GNN_GPUS`, or else takes one each where the live
    machines have enough."""
    gpu_features: Annotated[float, Field(ge=0, le=1)] | Literal["auto"] = "auto"
    """The share of a machine's features that each GPU holds. `auto` follows free memory."""
    cpus: Annotated[int, Field(ge=1)] | Literal["auto"] = "auto"
    """CPUs per worker. `auto` reserves one, and shares a machine's cores evenly among its workers."""
    replicate_edges: bool = True
    """Keep all edges on each machine if they fit, so that sampling needs no round trip."""
    max_failures: int = Field(default=3, ge=-1)
    """Restarts after an exception, a lost worker or a lost machine before giving up; -1 never gives up."""
    wait_seconds: Annotated[float, Field(ge=0)] | None = None
    """How long to wait for room on the cluster. Unset, it is 15 minutes, but a cluster that is too small and
    has no autoscaler is refused at once, or three minutes after it loses a machine."""
    checkpoint_seconds: float = Field(default=30.0, ge=0)
    """Time between checkpoints within an epoch."""
    scratch: str | None = None
    """Local folder for shards. The default is each machine's `DIST_GNN_SCRATCH`, or `~/.cache/dist-gnn`."""

    @field_validator("workers")
    @classmethod
    def _ordered(cls, workers: int | tuple[int, int]) -> int | tuple[int, int]:
        if isinstance(workers, tuple) and not 1 <= workers[0] <= workers[1]:
            raise ValueError("[min, max] needs 1 <= min <= max")
        return workers

    @property
    def worker_range(self) -> tuple[int, int]:
        return self.workers if isinstance(self.workers, tuple) else (self.workers, self.workers)


class Config(Section):
    graph: str = Field(min_length=1)
    """The stored graph: a path or URI."""
    output: str = Field(min_length=1)
    """The run's folder: a path or URI that every machine reaches."""
    seed: int = Field(default=0, ge=0)
    """Seeds the weights, the order of examples, sampling and dropout."""
    task: str = "node_classification"
    """What is predicted: see [Models and tasks](models.md)."""
    target: str | None = None
    """The type or relation to predict. Unset, it is the only one, or else the only one with labels."""
    labels: str | None = None
    """A table of `id`, `label` and optionally `split`, `time` and `weight`. It replaces the stored labels."""
    query: str | None = None
    """What to predict, [as a sentence](queries.md). It replaces `task`, `target` and `labels`."""
    model: ModelConfig = ModelConfig()
    sampling: SamplingConfig = SamplingConfig()
    train: TrainConfig = TrainConfig()
    cluster: ClusterConfig = ClusterConfig()

    def changed(self, settings: Mapping[str, Any]) -> "Config":
        return build_config(self.given, settings)

    @property
    def given(self) -> dict[str, Any]:
        """The settings that were given or chosen, by dotted key."""
        return flatten(self.model_dump(exclude_unset=True))


# Not in the fields above, since a stored run must open with whatever settings it was allowed.
LIMITS = {
    "seed": 2**63 - 1,
    "model.hidden": 16_384,
    "model.layers": 256,
    "model.order": 64,
    "model.heads": 256,
    "model.max_hops": 256,
    "model.eigenvectors": 10_000,
    "model.embedding_width": 4096,
    "train.batch_size": 2**31,
    "train.negatives": 10_000,
}
# These are `auto` unless they are given. `train` then chooses them: see `training/planning/recipe.py`.
# A field's own default holds where no rule applies, and for a stored run from before the setting existed.
AUTO_KEYS = [
    *("task", "model.name", "model.hidden", "model.layers", "model.dropout", "model.input_dropout"),
    *("model.residual", "model.layer_norm", "model.dense_layers", "model.readout", "model.number_bins"),
    *("model.embeddings", "model.label_inputs", "model.degree_inputs", "model.windows"),
    *("sampling.fanouts", "sampling.exact_outer", "sampling.method"),
    *("train.epochs", "train.batch_size", "train.lr", "train.schedule", "train.weight_decay"),
    *("train.patience", "train.averaging", "train.metric", "train.calibrate"),
    *("train.negatives", "train.link_loss", "cluster.workers"),
]
_TAKE_AUTO = ("model.embeddings", "model.windows", "train.weight_decay", "train.patience", "train.metric")
PATH_KEYS = ("graph", "output", "labels", "train.init_from", "cluster.scratch")
_ARGUMENT_KEYS = ("model.args", "train.optimizer_args")  # each is one setting, whose value is a mapping


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings as {"a.b": value}."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, Mapping) and f"{prefix}{name}" not in _ARGUMENT_KEYS:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


DEFAULTS = flatten(Config(graph="-", output="-").model_dump())
KEYS = list(DEFAULTS)
_SECTIONS = {key.split(".")[0] for key in KEYS if "." in key}
_OTHER_NAMES = {  # as other tools call them; spelling alone would not find these
    "learning_rate": "train.lr",
    "l2": "train.weight_decay",
    "early_stopping": "train.patience",
    "hidden_channels": "model.hidden",
    "num_neighbors": "sampling.fanouts",
    "output_dir": "output",
}


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        # The indented lines quote the file, which may hold a password.
        lines = (line for line in str(error).splitlines() if not line.startswith("    "))
        raise UserError(f"{source} is not valid YAML: {' '.join(map(str.strip, lines))}") from None


def parse_overrides(overrides: Iterable[str]) -> dict[str, Any]:
    """`a.b=value` words as settings. Paths and queries stay as typed; other values are YAML."""
    settings = {}
    for word in overrides:
        key, equals, value = word.partition("=")
        if not equals:
            raise UserError(f"{word!r} is not a setting. Write key=value, such as train.epochs=50.")
        is_text = key in (*PATH_KEYS, "query") and value != "null"
        settings[key] = value if is_text else parse_yaml(value, f"The value in {word!r}")
    return settings


def as_words(settings: Mapping[str, Any]) -> str:
    """Settings as a command takes them."""
    texts = (json.dumps(value, separators=(",", ":")).strip('"') for value in settings.values())
    return " ".join(f"{key}={text}" for key, text in zip(settings, texts, strict=True))


def build_config(*layers: Mapping[str, Any]) -> Config:
    """Validate settings, nested or dotted; later layers override earlier ones."""
    nested: dict[str, Any] = {}
    for layer in layers:
        for key, value in flatten(layer).items():
            if key in _SECTIONS and value is None:
                continue
            if (parent := ".".join(key.split(".")[:2])) in _ARGUMENT_KEYS and parent != key:
                section, name, argument = key.split(".", 2)  # such as model.args.heads=8
                value = nested.get(section, {}).get(name, {}) | {argument: value}
                key = parent
            if key not in KEYS:
                misplaced = [k for k in KEYS if k.split(".")[-1] == key.split(".")[-1]]
                misplaced += [k for k in KEYS if k.startswith(f"{key}.")]
                misplaced += [k for word, k in _OTHER_NAMES.items() if key.split(".")[-1] == word]
                hint = f"Did you mean {misplaced[0]!r}?" if misplaced else suggestion(key, KEYS)
                raise UserError(f"Unknown setting {key!r}. {hint}")
            section, _, name = key.rpartition(".")
            target = nested.setdefault(section, {}) if section else nested
            target[name] = str(value) if key in PATH_KEYS and value is not None else value
            if key in AUTO_KEYS and key not in _TAKE_AUTO and value == "auto":
                del target[name]
    try:
        return Config.model_validate(nested)
    except ValidationError as error:
        raise UserError(_explain(error)) from None


def _explain(error: ValidationError) -> str:
    lines: dict[str, str] = {}
    for problem in error.errors():
        path = [str(part) for part in problem["loc"]]
        key = ".".join(path[: 2 if path[0] in _SECTIONS else 1])
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "missing" and len(path) == 1:
            lines[key] = f"The setting {key!r} is required: put it in the config, or add {key}=PATH."
        elif key not in lines or problem["type"] == "value_error":
            lines[key] = f"Bad value {problem['input']!r} for {key}: {reason}."
    return "\n".join(lines.values())


def fanouts_for(hops: int, fanouts: Fanouts | None, key: str) -> list[int]:
    """One fanout per hop of a model, from the seeds outward."""
    if fanouts is None:
        return [15, 10, *[5] * hops][:hops]
    given = [fanouts] if isinstance(fanouts, int) else list(fanouts)
    try:
        given = [_fanout(value) for value in given]
    except ValueError as error:
        raise UserError(f"Bad value {fanouts!r} for {key}: {error}.") from None
    if len(given) not in (1, hops):
        raise UserError(
            f"{key} has {len(given)} numbers, {given}, but the model takes {hops} hops. "
            f"Give {hops} fanouts, or one number for every hop."
        )
    return given * hops if len(given) == 1 else given

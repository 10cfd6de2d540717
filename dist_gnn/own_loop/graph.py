"""What `open_graph` returns: a hosted graph that makes loaders, and saves a model as a run."""

import operator
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pyarrow as pa
import torch

from dist_gnn.config import fanouts_for, flatten
from dist_gnn.errors import UserError, suggestion
from dist_gnn.files import Location, PathLike
from dist_gnn.files.scratch import Scratch
from dist_gnn.loader.batches import Loader
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.target import View
from dist_gnn.loader.formats.layout import EdgeName
from dist_gnn.loader.hosting import HostedShard, host_shard
from dist_gnn.loader.sampler import Sampling
from dist_gnn.loader.tiers import tiered
from dist_gnn.own_loop.batches import Batches, Source
from dist_gnn.own_loop.encoding import read_encoding
from dist_gnn.own_loop.formats import FORMATS, Converter
from dist_gnn.own_loop.processes import joined_group, joined_worker, rank_and_size
from dist_gnn.own_loop.saving import save_run
from dist_gnn.own_loop.seeds import seed_examples
from dist_gnn.own_loop.steps import Ranks
from dist_gnn.run.hosting import hosted_for_run
from dist_gnn.store.indexes.keys import key_reader
from dist_gnn.store.indexes.node_arrays import node_types

_serving = set["OpenGraph"]()  # other machines read from these, so they stay open though nothing names them


def _leave(stack: ExitStack, waits: bool) -> None:
    """Close what `stack` holds. With `waits`, first serve the other ranks until they have got here too."""
    if waits:
        with suppress(RuntimeError):  # another rank has ended already
            stack.close()
    else:  # an exception skips the barriers at the ends of the `with` blocks
        stack.__exit__(GeneratorExit, GeneratorExit(), None)


def _is_failure(error: BaseException | None) -> bool:
    """Whether this exception ends the rank early. `sys.exit(0)` is an ordinary end."""
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def _leave_unclosed(stack: ExitStack, is_serving: bool) -> None:
    """Close a graph that the user left open. A rank that has failed must not wait for the others."""
    _leave(stack, waits=is_serving and not hasattr(sys, "last_value"))


def _flat_settings(settings: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(settings, Mapping | None):
        raise UserError(f"The settings must be a mapping from a config's keys to values, not {settings!r}.")
    return flatten(settings or {})


def _whole_number(name: str, value: Any, least: int) -> int:
    with suppress(TypeError):
        if operator.index(value) >= least:
            return operator.index(value)
    raise UserError(f"{name} is {value!r}. Give a whole number, {least} or more.")


def _device(given: torch.device | str | int | None) -> torch.device:
    try:
        device = torch.device("cpu" if given is None else given)
    except (RuntimeError, TypeError) as error:
        raise UserError(f"The device {given!r} cannot be used: {error}") from None
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda" or not torch.cuda.is_available():
        raise UserError(
            f"The device is {given!r}, but a loader needs the CPU or a CUDA GPU that torch finds."
        )
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


class OpenGraph:
    """A stored graph, open for loaders. With several ranks, all of them open it, and all close it."""

    def __init__(self, location: Location, settings: Mapping[str, Any] | None) -> None:
        settings = _flat_settings(settings)
        group = joined_group()
        # One rank fits the encoding, so that all have the same. Planning draws a model's random weights.
        with group.together(), torch.random.fork_rng([]):
            encodings = [read_encoding(location, settings)] if group.rank == 0 else []
        (self._encoding,) = group.gather(encodings)[0]
        model_spec, config = self._encoding.model_spec, self._encoding.config
        with ExitStack() as stack:
            # Each rank may name a scratch folder of its own.
            scratch = Scratch(config.changed(settings).cluster.scratch)
            worker = joined_worker(group, scratch, stack)
            hosting = host_shard(self._encoding.shard_spec, worker, config.cluster.replicate_edges)
            self._hosted = stack.enter_context(hosted_for_run(hosting, model_spec, training=True))
            self._known_ranks = Ranks(group.rank, group.gather(self._hosted.worker.machine))
            self._stack = stack.pop_all()
        pa.default_memory_pool().release_unused()  # what fitting the encoding and building the shard freed
        self._stored = self._hosted.shard_spec.stored
        self._tiers: dict[torch.device, HostedShard] = {}
        self._trained_with: dict[str, Any] = {}  # the settings of the latest "train" loader, for `save`
        self._finalizer = weakref.finalize(self, _leave_unclosed, self._stack, worker.machines > 1)
        if worker.machines > 1:
            _serving.add(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._close(waits=not _is_failure(error))

    def __reduce__(self) -> Any:
        raise UserError("An open graph cannot be sent to another process. Call open_graph in each process.")

    def close(self) -> None:
        """Release the shard. With several ranks, this waits until all have called it."""
        self._close(waits=not _is_failure(sys.exception()))  # in a `finally`, the others may never get here

    def _close(self, waits: bool) -> None:
        if self._finalizer.detach():
            _serving.discard(self)
            _leave(self._stack, waits)

    def _check_open(self) -> None:
        if not self._finalizer.alive:
            raise UserError(f"{self._stored.location} has been closed. Use its loaders before `close`.")

    # What a model needs to know

    @property
    def classes(self) -> list[Any]:
        """The labels that a batch's class numbers stand for. A regression has none."""
        return list(self._encoding.model_spec.labels.classes)

    @property
    def label_scale(self) -> tuple[float, float]:
        """A regression's `(mean, spread)`: a batch has `(label - mean) / spread`. Only `train` scales."""
        labels = self._encoding.model_spec.labels
        return labels.mean, labels.spread

    @property
    def target(self) -> str:
        """The name of the seeds' node type."""
        return self._stored.target_type.name

    @property
    def metadata(self) -> tuple[list[str], list[EdgeName]]:
        """The node types and the edge types, as PyG's `HeteroData.metadata()` gives them."""
        layout = self._encoding.model_spec.layout
        return list(layout.node_types), layout.edge_types

    @property
    def num_features(self) -> int | dict[str, int]:
        """The width of the nodes' features. If batches have types, it is a mapping by node type."""
        model_spec = self._encoding.model_spec
        widths = {
            name: sum(width for _, width in model_spec.input_columns(node_type))
            for node_type, name in enumerate(model_spec.encoders)
        }
        return widths if model_spec.layout.is_typed else widths[self.target]

    @property
    def num_edge_features(self) -> int | dict[EdgeName, int]:
        """The width of the edges' features. If batches have types, it is a mapping by edge type."""
        return self._encoding.model_spec.layout.edge_widths

    @property
    def num_nodes(self) -> int:
        """One more than the highest node number. All types share one range of numbers."""
        return self._stored.manifest.size

    def ids(self, nodes: Any, node_type: str | None = None) -> list[Any]:
        """The user's ids of these node numbers. Their type is the target, or else `node_type`."""
        names = self._stored.manifest.type_names
        name = self.target if node_type is None else node_type
        if name not in names:
            raise UserError(f"The graph has no node type {name!r}. {suggestion(name, names)}")
        numbers = np.asarray(nodes.cpu() if isinstance(nodes, torch.Tensor) else nodes).reshape(-1)
        if not len(numbers):
            return []
        if numbers.dtype.kind not in "iu" or numbers.min() < 0 or numbers.max() >= self.num_nodes:
            raise UserError(
                f"`ids` takes one type's node numbers as a batch has them, from 0 to {self.num_nodes - 1:,}."
            )
        types = node_types(self._stored)[numbers]
        if len(others := np.flatnonzero(types != names.index(name))):
            raise UserError(
                f"Node {numbers[others[0]]} has the type {names[types[others[0]]]!r}, not {name!r}. "
                "Give the type too: graph.ids(nodes, TYPE)."
            )
        return key_reader(self._stored, names.index(name))(pa.array(numbers)).to_pylist()

    # Loaders

    def _sampling(self, fanouts: Sequence[int] | None, format: str) -> Sampling:
        config = self._encoding.config.sampling
        given = config.fanouts if fanouts is None else fanouts
        if isinstance(given, np.ndarray | torch.Tensor):
            given = given.tolist()
        if not isinstance(given, list | tuple) or not given:
            raise UserError(
                f"fanouts is {given!r}. Give a list with a number for each hop, such as [15, 10]."
            )
        by_hop = fanouts_for(len(given), [_whole_number("A fanout", hop, -1) for hop in given], "fanouts")
        return Sampling(
            by_hop, labor=config.method == "labor", expands_once=format == "pyg", is_compiled=True
        )

    def _ranks(self) -> Ranks:
        """The ranks that opened the graph. If their group began only later, each holds the whole graph."""
        rank, size = rank_and_size()
        if self._known_ranks.size == 1 and size > 1:  # kept, because the group may end before `save`
            self._known_ranks = Ranks(rank, [0] * size)
        return self._known_ranks

    def _tiered(self, loader: Loader, examples: Examples) -> HostedShard:
        """The shard, with the cache and the GPU placement that suit this loader. Every rank calls this."""
        hosted, model_spec = loader.hosted, self._encoding.model_spec
        if len(set(hosted.worker.group.gather((loader.seed, loader.batch_size)))) > 1:
            raise UserError(
                "The ranks gave `loader` different values of seed or batch_size, so they would not divide "
                "the same steps. Give all the same. Each rank draws its own neighbours anyway."
            )
        starts = examples.nodes.numpy().searchsorted
        held = {nodes: examples[starts(nodes.start) : starts(nodes.stop)] for nodes in hosted.shard.nodes}
        config = self._encoding.config.changed({"train.batch_size": loader.batch_size})
        tiers = tiered(hosted, held, loader.sampling, config, int(model_spec.withholds_inputs))
        return self._stack.enter_context(tiers)

    def loader(
        self,
        seeds: Any,
        fanouts: Sequence[int] | None = None,
        batch_size: int | None = None,
        *,
        format: str | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        device: torch.device | str | int | None = None,
        drop_last: bool = False,
        divided: bool = True,
    ) -> Batches:
        """The batches of "train", "val", "test", "all" or a list of ids.

        Args:
            seeds: The examples. Only "train" hides the held-out nodes.
            fanouts: Neighbours to draw at each hop, from the seeds outward; -1 takes all.
            batch_size: Examples a step, over all ranks.
            format: "dgl" or "pyg".
            shuffle: Whether each epoch has another order. Unset, only "train" is shuffled.
            seed: Seeds the order and the sampling. It must be the same on all ranks.
            device: Where the batches are put. Unset, it is the CPU.
            drop_last: Whether to leave out a last step that has fewer than `batch_size` examples.
            divided: Whether the ranks divide each step. Otherwise this rank gets every example.
        """
        self._check_open()
        model_spec, config = self._encoding.model_spec, self._encoding.config
        format = format or config.model.format or "dgl"
        if format not in FORMATS:
            raise UserError(f"The format cannot be {format!r}. {suggestion(format, FORMATS)}")
        task, device = model_spec.task(), _device(device)
        is_training = isinstance(seeds, str) and seeds == "train"
        if shuffle and not is_training and model_spec.config.model.label_inputs:
            raise UserError(
                'With model.label_inputs, only the "train" loader withholds its seeds\' labels. '
                "A model that trained on these seeds would read its answers. Give them as `labels`, and use "
                '"train". To predict them, leave shuffle out.'
            )
        loader = Loader(
            replace(self._hosted, worker=replace(self._hosted.worker, device=device)),
            task.scoring_view,
            self._sampling(fanouts, format),
            _whole_number("batch_size", config.train.batch_size if batch_size is None else batch_size, 1),
            _whole_number("seed", config.seed if seed is None else seed, 0),
        )
        examples = seed_examples(self._encoding, self._stored, seeds)
        if is_training and device not in self._tiers and (divided or self._hosted.worker.group.size == 1):
            self._tiers[device] = self._tiered(loader, examples)

        def open_loader() -> Loader:
            self._check_open()
            return replace(loader, hosted=self._tiers.get(device, loader.hosted))

        @lru_cache(2)
        def epoch_examples(epoch: int) -> tuple[Examples, View]:
            return task.epoch(self._stored, examples, epoch) if is_training else (examples, loader.view)

        converter = Converter(model_spec.layout, self.target, self._encoding.has_labels)
        ranks = self._ranks if divided else lambda: Ranks(0, [0])
        source = Source(
            open_loader, epoch_examples, ranks, converter.pyg if format == "pyg" else converter.dgl
        )
        batches = Batches(source, is_training if shuffle is None else bool(shuffle), drop_last)
        len(batches)  # refuses now a batch size that leaves a rank without examples
        if is_training:
            self._trained_with = {
                "model.format": format,
                "sampling.fanouts": loader.sampling.fanouts,
                "train.batch_size": loader.batch_size,
            }
        return batches

    def save(
        self,
        model: torch.nn.Module,
        run: PathLike,
        settings: Mapping[str, Any] | None = None,
        *,
        overwrite: bool = False,
    ) -> None:
        """Write the model as a run, for `predict`, `evaluate`, `serve` and `load`. Only rank 0 writes.

        Args:
            model: The model, which may be wrapped by DDP or torch.compile. Its class must be importable.
            run: The run's folder.
            settings: `model.args`, which build the model again. `model.format` and `sampling.fanouts` are
                those of the "train" loader, unless they are given.
            overwrite: Replace the run that is already there.
        """
        settings = _flat_settings(settings)
        if self._ranks().rank == 0:
            save_run(self._encoding, model, Location(run), settings, self._trained_with, overwrite)

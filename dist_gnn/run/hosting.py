"""Hosting a graph for a run: its shard, with the inputs that the run's model was fitted to."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor

from dist_gnn.errors import UserError
from dist_gnn.loader.hosting import HostedShard
from dist_gnn.loader.inputs.attaching import with_inputs, with_time
from dist_gnn.loader.inputs.withholding import Withholding
from dist_gnn.loader.shard.local import shared
from dist_gnn.run.spec import ModelSpec
from dist_gnn.store.indexes.node_arrays import node_hashes

_EXACT_SCORING = (
    "Prediction and the final scores take all neighbours. To take fewer, give `predict` --fanouts, or in a "
    "graph with times train with sampling.method=latest."
)


@contextmanager
def _advising_on_memory() -> Iterator[None]:
    """Turn running out of memory into an error that names the settings to lower."""
    try:
        yield
    except torch.cuda.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory. Lower train.batch_size, sampling.fanouts, cluster.gpu_features "
            "or model.hidden. " + _EXACT_SCORING
        ) from error
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and "can't allocate memory" not in str(error):
            raise
        raise UserError(
            "A worker ran out of memory. Lower train.batch_size, train.negatives, sampling.fanouts or "
            "model.hidden. " + _EXACT_SCORING
        ) from error


@contextmanager
def hosted_for_run(
    hosting: AbstractContextManager[HostedShard], model_spec: ModelSpec, training: bool = False
) -> Iterator[HostedShard]:
    """Enter `hosting`, and give its shard the run's inputs. Every worker calls this."""
    with hosting as hosted, _advising_on_memory():
        stored = hosted.shard_spec.stored
        task = model_spec.task()

        def training_labels() -> tuple[Tensor, Tensor]:
            examples = task.examples(stored, range(stored.manifest.size), task.training_splits)
            far = model_spec.labels.far
            return examples.nodes, examples.targets.clamp(-far, far) if far else examples.targets

        withholding = Withholding()
        if training and model_spec.withholds_inputs:
            with hosted.worker.group.together():
                predicted_type = model_spec.target_type if task.takes_labels else None
                withholding = Withholding(shared(node_hashes(stored)), predicted_type)
        hosted = with_time(hosted, draws_latest=model_spec.config.sampling.method == "latest")
        yield with_inputs(hosted, model_spec.inputs.values(), training_labels, withholding)

"""What a run records of a user's model code, and refusing code that has changed since."""

import inspect
import logging
from contextlib import suppress
from pathlib import Path

from dist_gnn.errors import UserError
from dist_gnn.files import Location
from dist_gnn.models import LAYERS
from dist_gnn.models.importing import import_model_class
from dist_gnn.models.probe import agree
from dist_gnn.run.folder import MODEL_SOURCE
from dist_gnn.run.spec import ModelSpec

log = logging.getLogger("dist_gnn")


def _source_file(name: str) -> bytes | None:
    """The content of the file that defines the model's class, or None if it has no file."""
    with suppress(OSError, TypeError):
        return Path(inspect.getfile(import_model_class(name))).read_bytes()
    return None


def with_provenance(model_spec: ModelSpec) -> ModelSpec:
    """For a user's model: the spec with its source and its answer to a synthetic batch.

    The spec gets a warning too, if the model's answers depend on the batch.
    """
    name = model_spec.config.model.name
    if name in LAYERS:
        return model_spec
    probe = model_spec.probe(model_spec.build())
    warnings = list(model_spec.warnings)
    if probe.depends_on_batch():
        warnings.append(
            f"The answers of {name} depend on the other nodes in the batch, even with all neighbours. "
            "A layer that normalises by the batch's degrees does that, and so do more layers than fanouts. "
            "So the same node may get another prediction in another request. Give a fanout for each "
            "layer, and use layers that read only incoming edges."
        )
        log.warning("%s", warnings[-1])
    changes = {"source": _source_file(name), "probe_answer": probe.answer(), "warnings": warnings}
    return model_spec.model_copy(update=changes)


def check_code(model_spec: ModelSpec, run: Location) -> None:
    """Refuse a user's model whose code now gives another answer than it gave when the run began."""
    if model_spec.probe_answer is None:
        return
    if not agree(model_spec.probe_answer, model_spec.probe(model_spec.build()).answer()):
        raise UserError(
            f"The code of {model_spec.config.model.name} has changed since {run} was trained: it now gives "
            "another answer to the same batch. Restore the code and its libraries' versions, or train again. "
            f"{run / MODEL_SOURCE} is a copy of its file."
        )

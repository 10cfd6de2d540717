"""What `dist_gnn.load` returns."""

import logging
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.prediction.explain import explain
from dist_gnn.prediction.jobs import Job
from dist_gnn.prediction.resident import Resident
from dist_gnn.tables.source import Source
from dist_gnn.tasks.questions import Inputs, Output, Question

log = logging.getLogger("dist_gnn")


class Predictor:
    """A model and its graph, open in this process. Calls change nothing, so many threads may make them."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._resident = Resident(job)

    @property
    def classes(self) -> list[Any]:
        """In the order of `scores`."""
        return list(self._job.saved.model_spec.labels.classes)

    def _question(self, inputs: Inputs) -> Question | None:
        question = self._resident.task.read(inputs, self._resident.rows)
        for warning in question.warnings if question else ():
            log.warning("%s", warning)
        return question

    def predict(
        self,
        nodes: Source | None = None,
        edges: Source | None = None,
        *,
        ids: Source | None = None,
        pairs: Source | None = None,
        embeddings: bool = False,
        top: int | None = None,
        at: Any = None,
    ) -> Any:
        """Predictions for new `nodes`, stored `ids` or `pairs`, in their order.

        Arrow tables give an Arrow table. Anything else gives a pandas DataFrame; `ids` may be a list.
        `nodes` and `edges` may be mappings from the names of types and relations to tables.
        """
        task = self._resident.task
        stored = self._job.shard_spec.stored
        inputs = task.unit.inputs(stored, nodes, edges, ids, pairs, Output.of(stored, embeddings, top, at))
        as_arrow = any(isinstance(table, pa.Table) for table in (*dict(inputs.nodes).values(), ids, pairs))
        question = self._question(inputs)
        if question is None:
            raise UserError("Give nodes, ids or pairs. For the whole graph, use dist_gnn.predict.")
        table = self._resident.predictions(question, inputs.output)
        return table.replace_schema_metadata(self._job.saved.metadata()) if as_arrow else table.to_pandas()

    def explain(
        self,
        id: int | str,
        nodes: Source | None = None,
        edges: Source | None = None,
        *,
        top: int = 10,
        at: Any = None,
    ) -> dict[str, Any]:
        """The `top` neighbours and columns that moved a node's prediction. It is stored, or in `nodes`."""
        task = self._resident.task
        if not task.takes_labels or not self._resident.rows.takes_new_nodes:
            raise UserError(
                "explain is for node classification and regression, with any model but spectral. "
                f"This run is {task.config.task} with {task.config.model.name}."
            )
        if top < 1:
            raise UserError(f"--top is {top}. Give 1 or more.")
        stored = self._job.shard_spec.stored
        inputs = task.unit.inputs(stored, nodes, edges, [id], output=Output.of(stored, False, None, at))
        question = self._question(inputs)
        assert question is not None
        return explain(self._resident.inference(question), self._job.saved.model_spec, question, top)

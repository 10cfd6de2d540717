"""What `dist_gnn.load` returns: a `Predictor` with only the names that users may rely on."""

import logging
from typing import Any

import pyarrow as pa

from dist_gnn.errors import UserError
from dist_gnn.prediction.explain import check_explainable, explain
from dist_gnn.prediction.predictor import Predictor
from dist_gnn.prediction.requests import RawRequest, Request
from dist_gnn.tables.source import Source
from dist_gnn.tasks import task_type

log = logging.getLogger("dist_gnn")


class LoadedModel:
    """A model and its graph, open in this process. Calls change nothing, so threads may share it."""

    def __init__(self, predictor: Predictor) -> None:
        self._predictor = predictor.resident()

    @property
    def classes(self) -> list[Any]:
        """The classes, in the order of `scores`."""
        return list(self._predictor.saved.model_spec.labels.classes)

    def _read(self, raw_request: RawRequest) -> Request:
        request = self._predictor.reader().read(raw_request)
        if request.keyed is None:
            raise UserError("Give nodes, ids or pairs. For the whole graph, use dist_gnn.predict.")
        for warning in request.warnings:
            log.warning("%s", warning)
        return request

    def predict(
        self,
        nodes: Source | None = None,
        edges: Source | None = None,
        *,
        changed: Source | None = None,
        ids: Source | None = None,
        pairs: Source | None = None,
        embeddings: bool = False,
        top: int | None = None,
        at: Any = None,
        approximate: bool = False,
    ) -> Any:
        """Predictions for new `nodes`, stored `ids` or `pairs`, in their order.

        Arrow tables give an Arrow table. Anything else gives a pandas DataFrame; `ids` may be a list.
        `nodes` and `edges` may be mappings from the names of types and relations to tables.
        `changed` has other values for stored rows, and `edges` may join stored nodes. Nothing is stored.
        """
        raw_request = RawRequest(
            nodes, edges, ids, pairs, embeddings, top, at, approximate=approximate, changed=changed
        )
        table = self._predictor.answer(self._read(raw_request))
        node_tables, _ = self._predictor.reader().tables(raw_request)
        given = [*(source for _, source in node_tables), ids, pairs]
        if any(isinstance(source, pa.Table) for source in given):
            return table.replace_schema_metadata(self._predictor.metadata())
        return table.to_pandas()

    def explain(
        self,
        id: int | str,
        nodes: Source | None = None,
        edges: Source | None = None,
        *,
        destination: int | str | None = None,
        top: int = 10,
        at: Any = None,
    ) -> dict[str, Any]:
        """The `top` neighbours and columns that moved the prediction of a stored node, or one in `nodes`.

        A model that recommends explains one `destination`, which by default is the node's best.
        """
        predictor, model_spec = self._predictor, self._predictor.saved.model_spec
        check_explainable(model_spec, top)
        if task_type(model_spec.config.task).recommends:
            from dist_gnn.prediction.explain_pair import explain_pair

            request = self._read(RawRequest(nodes, edges, [id], top=1, at=at))
            return explain_pair(predictor.for_request(request), model_spec, request, destination, top)
        if destination is not None:
            raise UserError("--destination is for a model that recommends. Leave it out.")
        request = self._read(RawRequest(nodes, edges, [id], at=at))
        return explain(predictor.for_request(request), model_spec, request, top)

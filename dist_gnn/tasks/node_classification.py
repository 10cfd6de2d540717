"""One class for each node, trained by cross-entropy."""

from collections.abc import Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.nn import functional

from dist_gnn.columns import TRAIN
from dist_gnn.errors import UserError
from dist_gnn.graph.group import Group
from dist_gnn.store.reader import StoredGraph, split_codes
from dist_gnn.store.shard import Hidden
from dist_gnn.tables.features import list_array
from dist_gnn.tables.labels import labels_like
from dist_gnn.tables.values import as_text
from dist_gnn.tasks.metrics import confusion_matrix, confusion_scores, mean_ranking_scores, ranking_scores
from dist_gnn.tasks.task import Examples, Task

MAX_CLASSES = 5000


class NodeClassification(Task):
    metrics = ("accuracy", "macro_f1", "roc_auc", "average_precision")

    @classmethod
    def survey(cls, stored: StoredGraph) -> list[Any]:
        classes, trainable = set[Any](), 0
        for batch in stored.scan("nodes", ["label", "split"]):
            classes.update(batch["label"].drop_null().unique().to_pylist())
            trainable += len(batch["label"].filter(split_codes(batch["split"]) == TRAIN).drop_null())
            if len(classes) > MAX_CLASSES:
                raise UserError(
                    f"{stored.location} has over {MAX_CLASSES:,} different labels. Check --label-column."
                )
        if not trainable:
            raise UserError(
                f"{stored.location} has no training nodes: none has both a label and the split 'train'. "
                "Partition it again with labels (--label-column) and some 'train' rows."
            )
        return sorted(classes)

    @property
    def hidden(self) -> Hidden:
        return "nodes" if self.config.train.inductive else "nothing"

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def examples(self, stored: StoredGraph, nodes: range, splits: Collection[int]) -> Examples:
        pieces = [self.labelled(torch.empty(0, dtype=torch.int32), pa.nulls(0))]
        for batch in stored.scan("nodes", ["label", "split"], nodes):
            batch = batch.filter(np.isin(split_codes(batch["split"]), list(splits)))
            pieces.append(
                self.labelled(torch.tensor(batch["node"].to_numpy(), dtype=torch.int32), batch["label"])
            )
        return Examples.join(pieces)

    def labelled(self, nodes: Tensor, labels: pa.Array) -> Examples:
        """A label that the model does not know becomes one class more, which it never predicts."""
        classes, text = pa.array(self.classes), as_text(labels)
        targets = pc.index_in(labels_like(text, classes.type), classes).fill_null(len(classes))
        return Examples(nodes, torch.tensor(targets.to_numpy(), dtype=torch.int64))[
            torch.from_numpy(np.flatnonzero(text.is_valid()))
        ]

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(outputs.float(), targets, reduction="sum")

    def scores(self, outputs: Tensor, targets: Tensor, group: Group, brief: bool) -> dict[str, Any]:
        known = len(self.classes)
        matrix = confusion_matrix(targets, outputs.argmax(1), known + 1, group)
        if not matrix.any():
            return {"count": 0, self.metric: None}
        scores = {"count": int(matrix.sum())} | confusion_scores(matrix)
        if not brief or self.metric not in scores:
            chances = outputs.double().softmax(1)
            columns = [1] if known == 2 else range(known)
            scores |= mean_ranking_scores(
                [ranking_scores(chances[:, c], targets == c, group) for c in columns]
            )
        per_class = [
            {"class": name} | figures
            for name, figures in zip(self.classes, scores["per_class"], strict=False)
        ]
        return scores | {
            "classes": self.classes,
            "per_class": per_class,
            "confusion": matrix[:known, :known].tolist(),
            "unknown_labels": int(matrix[known].sum()),
        }

    def predictions(self, outputs: Tensor) -> dict[str, pa.Array]:
        labels = pa.array(self.classes).take(outputs.argmax(1).numpy())
        return {"label": labels, "scores": list_array(outputs.softmax(1).numpy())}

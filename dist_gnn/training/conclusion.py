"""The last work of a run, with the best model: what the task has left to fit, and the final scores."""

from typing import Any

import torch
from torch import Tensor

from dist_gnn.config import fanouts_for
from dist_gnn.inference.outputs import Inference
from dist_gnn.run.network import Network
from dist_gnn.tasks.examples import Examples
from dist_gnn.workers.hosting import HostedShard


def conclude(network: Network, hosted: HostedShard, val: Examples, test: Examples) -> dict[str, Any]:
    task, worker = network.task, hosted.worker
    fanouts = fanouts_for(
        network.model.hops, task.config.sampling.eval_fanouts or -1, "sampling.eval_fanouts"
    )
    inference = Inference(network.eval(), hosted.view(training=False), hosted, fanouts)

    def outputs_of(nodes: Tensor) -> Tensor:
        share = worker.span(len(nodes))
        own = nodes[share.start : share.stop]
        with inference.reading(own) as read:
            pieces = dict(worker.group.gather((worker.position, read(own)[0])))
        return torch.cat([pieces[position] for position in sorted(pieces)])

    task.conclude(hosted.shard_spec.stored, outputs_of)
    outputs = inference.outputs(Examples.join([val, test])).split([len(val), len(test)])
    scores = [
        task.scores(*pair, worker.group, brief=True)["score"]
        for pair in zip(outputs, (val, test), strict=True)
    ]
    return {"metric": task.metric, "val": scores[0], "test": scores[1]}

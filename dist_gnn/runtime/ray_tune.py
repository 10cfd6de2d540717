"""Running a search's trials side by side on a cluster, through Ray Tune."""

import logging
import tempfile
from collections.abc import Callable
from typing import Any

import ray
from ray import tune

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import Outage, UserError
from dist_gnn.runtime.capacity import Capacity, ResourceRequest, hide_others_gpus
from dist_gnn.runtime.session import ray_session

_MOST_AT_ONCE = 8  # later trials build on earlier ones, so more would mostly change outdated settings


def _trainable(config: dict[str, Any]) -> dict[str, Any]:
    hide_others_gpus()
    try:
        result = ray.cloudpickle.loads(config["job"]).run()
    except (UserError, Outage) as error:
        result = error
    return {"result": ray.cloudpickle.dumps(result)}


class _Searcher(tune.search.Searcher):
    def __init__(self, next_job: Callable[[], Any], take: Callable[[Any], None]) -> None:
        super().__init__()
        self._next_job = next_job
        self._take = take
        self._running = set[str]()

    def suggest(self, trial_id: str) -> Any:
        if (job := self._next_job()) is None:
            return None if self._running else self.FINISHED
        self._running.add(trial_id)
        return {"job": ray.cloudpickle.dumps(job)}

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        self._running.remove(trial_id)
        if error or not result:
            raise Outage("A trial lost its machine too often. Run the same command again to go on.")
        if isinstance(found := ray.cloudpickle.loads(result["result"]), Exception):
            raise found
        self._take(found)

    def save(self, checkpoint_path: str) -> None:
        """The search keeps its own records."""


def run_trials(next_job: Callable[[], Any], take: Callable[[Any], None], cluster: ClusterConfig) -> None:
    """Each trial has `cluster.workers`.

    With none, it trains in the trial's own process, which has a worker's room.
    """
    workers = max(1, cluster.worker_range[0])
    with ray_session(workers), tempfile.TemporaryDirectory() as folder:
        request = ResourceRequest.for_cluster(cluster.model_copy(update={"workers": workers}))
        at_once = min(_MOST_AT_ONCE, max(1, request.room_on(Capacity.now().total) // workers))
        resources = (
            request.resources if cluster.workers == 0 else {"memory": 1}
        )  # Tune refuses an empty request
        logging.getLogger("ray.tune").setLevel(logging.ERROR)
        tune.run(
            _trainable,
            resources_per_trial=tune.PlacementGroupFactory([resources]),
            search_alg=_Searcher(next_job, take),
            num_samples=-1,
            max_concurrent_trials=at_once,
            max_failures=cluster.max_failures,
            storage_path=folder,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
        )

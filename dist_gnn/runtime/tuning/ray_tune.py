"""Running a search's trials side by side on a cluster, through Ray Tune."""

import logging
import math
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from typing import Any

import ray
from ray import tune

from dist_gnn.config import ClusterConfig
from dist_gnn.errors import Outage, UserError
from dist_gnn.failures import Failure, WorkersFailed
from dist_gnn.runtime.capacity import Capacity, ResourceRequest, hide_others_gpus
from dist_gnn.runtime.session import ray_session

log = logging.getLogger("dist_gnn")

_POLL_SECONDS = 2
_MOST_AT_ONCE = 8  # later trials build on earlier ones, so more would mostly change outdated settings


def _trainable(config: dict[str, Any]) -> dict[str, Any]:
    hide_others_gpus()
    try:
        result = ray.cloudpickle.loads(config["job"]).run()
    except (UserError, Outage) as error:
        result = error
    except Exception as error:  # Tune would only try again, and keep the traceback to itself
        result = WorkersFailed(Failure.from_error(error), "A trial failed.")
    return {"result": ray.cloudpickle.dumps(result)}


@ray.remote
def _wanted() -> None:
    """While this task waits for its resources, the autoscaler sees a demand for them."""


class _Room:
    """How many trials the cluster holds. It asks the autoscaler for machines for the others.

    A trial that waited for its own machine would spend its time doing so. And the autoscaler's
    `request_resources` would outlive a killed driver, and be overwritten by Ray Train.
    """

    def __init__(self, request: ResourceRequest) -> None:
        self._request = request
        self._waiting: list[Any] = []
        self._polled_at = -math.inf
        self._trials = 0

    def holds_more_than(self, running: int) -> bool:
        if time.monotonic() - self._polled_at > _POLL_SECONDS:
            self._polled_at = time.monotonic()
            capacity, request = Capacity.now(), self._request
            self._trials = min(_MOST_AT_ONCE, request.room_on(capacity.total) // request.least)
            if capacity.has_autoscaler and running >= self._trials:
                self._ask_for((_MOST_AT_ONCE - max(1, running)) * request.least)
        return running < max(1, self._trials)

    def _ask_for(self, workers: int) -> None:
        resources = self._request.resources
        task = _wanted.options(num_cpus=resources["CPU"], num_gpus=resources.get("GPU", 0))
        self._waiting = ray.wait(self._waiting, num_returns=len(self._waiting), timeout=0)[1]
        self._waiting += [task.remote() for _ in range(workers - len(self._waiting))]

    def close(self) -> None:
        for task in self._waiting:
            ray.cancel(task)


class _Restarts(tune.Callback):
    def on_trial_recover(self, iteration: int, trials: list, trial: Any, **info: Any) -> None:
        log.warning("A trial lost its process or its machine, and starts again. %s", trial.get_error())


class _FirstError(tune.Stopper):
    """Ends the search, and keeps why. Tune would take a searcher's exception for a trial's, and hide it."""

    error: Exception | None = None

    def __call__(self, trial_id: str, result: dict) -> bool:
        return False

    def stop_all(self) -> bool:
        return self.error is not None


class _Searcher(tune.search.Searcher):
    def __init__(self, next_job: Callable[[], Any], take: Callable[[Any], None], room: _Room) -> None:
        super().__init__()
        self._room = room
        self.stopper = _FirstError()
        self._next_job = next_job
        self._take = take
        self._running = set[str]()

    def suggest(self, trial_id: str) -> Any:
        if self.stopper.error or not self._room.holds_more_than(len(self._running)):
            return None
        if (job := self._next_job()) is None:
            return None if self._running else self.FINISHED
        self._running.add(trial_id)
        return {"job": ray.cloudpickle.dumps(job)}

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        self._running.remove(trial_id)
        try:
            if error or not result:
                raise Outage("A trial lost its machine too often. Run the same command again to go on.")
            if isinstance(trial := ray.cloudpickle.loads(result["result"]), Exception):
                raise trial
            self._take(trial)
        except Exception as problem:
            self.stopper.error = self.stopper.error or problem

    def save(self, checkpoint_path: str) -> None:
        """The search keeps its own records."""


def run_trials(next_job: Callable[[], Any], take: Callable[[Any], None], cluster: ClusterConfig) -> None:
    """Run the jobs that `next_job` gives, side by side, and pass each result to `take`.

    Each trial has `cluster.workers` workers. With 0, it trains in its own process, with one worker's room.
    """
    workers = max(1, cluster.worker_range[0])
    with ray_session(workers), tempfile.TemporaryDirectory() as folder:
        request = ResourceRequest.for_cluster(cluster.model_copy(update={"workers": workers}))
        # A trial with workers needs nothing itself, but Tune refuses an empty request.
        resources = request.resources if cluster.workers == 0 else {"memory": 1}
        logging.getLogger("ray.tune").setLevel(logging.ERROR)
        with closing(_Room(request)) as room:
            searcher = _Searcher(next_job, take, room)
            tune.run(
                _trainable,
                resources_per_trial=tune.PlacementGroupFactory([resources]),
                search_alg=searcher,
                stop=searcher.stopper,
                num_samples=-1,
                callbacks=[_Restarts()],
                max_failures=cluster.max_failures,
                storage_path=folder,
                trial_dirname_creator=lambda trial: trial.trial_id,
                verbose=0,
                raise_on_failed_trial=False,
            )
        if searcher.stopper.error:
            raise searcher.stopper.error

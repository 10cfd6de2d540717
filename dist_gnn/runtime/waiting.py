"""Waiting for room on a cluster: logging the reason for the wait, and giving up after a time limit."""

import logging
import time
from collections.abc import Callable

import ray

from dist_gnn.errors import UserError
from dist_gnn.runtime.capacity import Capacity, ResourceRequest, cpus_and_gpus

log = logging.getLogger("dist_gnn")

_DEFAULT_SECONDS = 900  # a cloud machine must boot, and pull an image of several GB
_REPLACEMENT_SECONDS = 180  # for a cluster without an autoscaler to get a lost machine back
_GRACE_SECONDS = 5  # Ray takes a moment to free what the last workers held
_POLL_SECONDS = 2
_REMINDER_SECONDS = 60


class PlacementWatch:
    """Reports why workers are not placed, and gives up after a time limit.

    Create the watch before asking Ray for workers, and call `check` for as long as they are needed.
    """

    def __init__(
        self,
        request: ResourceRequest,
        wait_seconds: float | None,
        is_placed: Callable[[], bool] | None = None,
    ) -> None:
        """A job with no placement group passes `is_placed`, which says whether the job has its workers."""
        self._is_placed = is_placed or self._groups_hold_enough
        self.request = request
        self._wait_seconds = wait_seconds
        self._earlier_groups = set(ray.util.placement_group_table())
        self._polled_at = self._placed_at = self._logged_at = time.monotonic()
        self._logged_obstacle: str | None = None
        capacity = Capacity.now()
        if wait_seconds is None and self._can_never_fit(capacity):
            raise UserError(f"{self._obstacle(capacity)} {self._remedy()}")

    def check(self) -> None:
        """Log why the workers are still not placed, and raise once the time limit has passed."""
        now = time.monotonic()
        if now - self._polled_at < _POLL_SECONDS:
            return
        self._polled_at = now
        if self._is_placed():
            self._placed_at = self._logged_at = now
            self._logged_obstacle = None
            return
        waited = now - self._placed_at
        if waited < _GRACE_SECONDS:
            return
        capacity = Capacity.now()
        obstacle = self._obstacle(capacity)
        limit = self._limit(capacity) if obstacle else max(self._limit(capacity), _DEFAULT_SECONDS)
        text = obstacle or f"There is room for {self.request}, but Ray has not placed them."
        if waited > limit:
            if not self._is_placed():  # this job itself may just have taken the room
                raise UserError(f"Gave up after {waited:.0f} s. {text} {self._remedy()}")
        elif (obstacle and obstacle != self._logged_obstacle) or now - self._logged_at > _REMINDER_SECONDS:
            self._logged_obstacle = obstacle
            self._logged_at = now
            log.info("Still waiting, for up to %.0f s more. %s", limit - waited, text)

    def _groups_hold_enough(self) -> bool:
        """Whether this job's placement groups hold enough workers. A group's id ends with its job's id."""
        job = ray.get_runtime_context().get_job_id()
        reserved = sum(
            len(group["bundles"])
            for name, group in ray.util.placement_group_table().items()
            if name.endswith(job) and name not in self._earlier_groups and group["state"] == "CREATED"
        )
        return reserved >= self.request.least

    def _can_never_fit(self, capacity: Capacity) -> bool:
        return not capacity.has_autoscaler and self.request.room_on(capacity.total) < self.request.least

    def _limit(self, capacity: Capacity) -> float:
        """The seconds to wait for the workers."""
        if self._wait_seconds is not None:
            return self._wait_seconds
        return _REPLACEMENT_SECONDS if self._can_never_fit(capacity) else _DEFAULT_SECONDS

    def _obstacle(self, capacity: Capacity) -> str | None:
        """Why the workers do not fit now, as a sentence. None if they fit."""
        request = self.request
        if (room := request.room_on(capacity.total)) < request.least:
            reason = f"the cluster has room for {room}: it has {cpus_and_gpus(capacity.total)}"
        elif (room := request.room_on(capacity.free)) < request.least:
            reason = f"other jobs leave room for {room}: {cpus_and_gpus(capacity.free)} are free"
        else:
            return None
        text = f"{request} are wanted, but {reason}."
        if capacity.has_autoscaler:
            text += f" The autoscaler is starting {capacity.starting} machine(s)."
        if capacity.failures:
            text += f" It could not start {capacity.failures[0]}."
        return text

    def _remedy(self) -> str:
        on_cpus = " set cluster.gpus=0," if self.request.uses_gpus else ""
        return (
            f"Lower cluster.workers (or --workers),{on_cpus} add machines, "
            "or wait longer with cluster.wait_seconds (or --wait)."
        )

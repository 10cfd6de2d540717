"""The search: each trial changes the best settings so far. Its records are in `tuning/` of the output."""

import json
import logging
import re
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dist_gnn.config import Config, build_config, flatten
from dist_gnn.errors import UserError, listed
from dist_gnn.files import Location
from dist_gnn.files.scratch import Scratch
from dist_gnn.run.folder import MODEL_JSON, RESULT, RunFiles, RunFolder, read_run
from dist_gnn.run.spec import ModelSpec
from dist_gnn.runtime.training import planned, run_plan
from dist_gnn.runtime.tuning import moves
from dist_gnn.runtime.tuning.trial import DROPPED, FINISHED, PAUSED, Trial, TrialJob, endless, quiet
from dist_gnn.store.graph_files import split_version
from dist_gnn.store.reader import StoredGraph
from dist_gnn.training.planning.recipe import as_before, with_choices
from dist_gnn.training.planning.specs import resolved, with_query_read
from dist_gnn.training.recording.checkpoints import latest_checkpoint
from dist_gnn.training.recording.output import RunOutput

log = logging.getLogger("dist_gnn")

_HEADER = "search.json"
_SEARCH_FILE = re.compile(r"search\.json|trial-\d+(\.json|/.+)")
_TRIAL_SHARE = 1 / 5  # of the minutes: the most that a trial gets at first
_SCORING_EPOCHS = 4  # the final scores take about as long as this many epochs
_REFIT_COST = 1.7  # of the best trial's time


def _settings(config: Config) -> moves.Settings:
    """The config's settings that decide what is learned, by dotted key. None of them is a secret."""
    settings = flatten(resolved(config).model_dump(mode="json"))
    return {key: value for key, value in settings.items() if not key.startswith(("cluster.", "output"))}


class Search:
    def __init__(
        self, given: Config, fixed: Collection[str], seconds: float, began: float, overwrite: bool
    ) -> None:
        self._fixed = fixed
        self._seconds = seconds
        self._output = Location(given.output)
        self._folder = self._output / "tuning"
        self._may_replace = overwrite
        stored = StoredGraph(Location(given.graph), Scratch(given.cluster.scratch))
        self._manifest = stored.manifest
        # Trials may run on other machines, so their paths are made absolute.
        paths = {"graph": given.graph, "labels": given.labels, "train.init_from": given.train.init_from}
        paths = {key: Location(path).uri if path else path for key, path in paths.items()}
        source = given.train.init_from and read_run(Location(given.train.init_from), ModelSpec.read)
        given, before = with_query_read(given, stored), self._earlier_header()
        if before:
            given = as_before(given, build_config(before["settings"], {"output": given.output}))
        config, _ = with_choices(given, stored, source or None)
        self._base = config.changed(paths | {"sampling": resolved(config).sampling.model_dump()})
        self._trials = dict[int, Trial]()
        path, mark, options = split_version(Location(given.graph))[0].uri.partition("?")
        version = self._open(stored.manifest.latest.number, before)
        self._graph = f"{path}@{version}{mark}{options}"
        names = (name for name in self._folder.files() if re.fullmatch(r"trial-\d+\.json", name))
        trials = (Trial.model_validate_json((self._folder / name).read()) for name in names)
        self._trials = {trial.number: trial for trial in sorted(trials, key=lambda trial: trial.number)}
        self._began = began - max((trial.clock for trial in self._trials.values()), default=0)
        self._running = set[int]()
        self._replaces()
        if self._trials:
            log.info(
                "Going on after %d trial(s) and %.1f minutes.", len(self._trials), (began - self._began) / 60
            )

    def _earlier_header(self) -> dict[str, Any] | None:
        """How the search in the output began, if it is to go on."""
        RunFolder(self._output).check_usable()
        content = (self._folder / _HEADER).read_if_there()
        has_trials = any(
            name.startswith("trial-") and _SEARCH_FILE.fullmatch(name) for name in self._folder.files()
        )
        return json.loads(content) if content and has_trials and not self._may_replace else None

    def _open(self, latest: int, before: dict[str, Any] | None) -> int:
        """Begin the records, or check them. Returns the version of the graph that all trials train on."""
        settings = _settings(self._base)
        header: dict[str, Any] = {
            "version": latest,
            "settings": settings,
            "fixed": sorted(settings.keys() & self._fixed),
        }
        if before:
            changed = [
                key
                for key, value in header["settings"].items()
                if before["settings"].get(key, value) != value
            ]
            if changed := changed or sorted(set(before["fixed"]) ^ set(header["fixed"])):
                raise UserError(
                    f"{self._output} holds a search with other settings: {listed(changed)}. "
                    "Choose another output, or replace it with --overwrite."
                )
            return before["version"]
        self._replaces()
        self._folder.remove_files(name for name in self._folder.files() if _SEARCH_FILE.fullmatch(name))
        (self._folder / _HEADER).write(json.dumps(header).encode())
        return latest

    def _config(self, trial: Trial) -> Config:
        place = {"graph": self._graph, "output": (self._folder / f"trial-{trial.number}").uri}
        return self._base.changed(trial.settings | place)

    def _replaces(self) -> bool:
        """Whether the output has a run. Without --overwrite, it must be one that this search has left."""

        def check(files: RunFiles) -> bool:
            if files.has_work and not self._may_replace and self._left_by(files) is None:
                raise UserError(
                    f"{self._output} holds a run. Choose another output, or replace it with --overwrite."
                )
            return files.has_work

        return read_run(self._output, check)

    def _left_by(self, files: RunFiles) -> Trial | None:
        """The trial that the output's run was made from."""
        saved = _settings(ModelSpec.read(files).config) if MODEL_JSON in files else {}
        for trial in self._trials.values():
            wanted = _settings(self._final_config(trial))
            if saved and saved | {"train.metric": wanted["train.metric"]} == wanted:
                return trial
        return None

    def _final_config(self, trial: Trial) -> Config:
        return self._base.changed(trial.settings | {"train.epochs": max(1, trial.epochs)})

    @property
    def _best(self) -> Trial | None:
        """The trial with the best score, among those that are not running. The earliest wins a tie."""
        scored = [
            trial
            for trial in self._trials.values()
            if trial.val is not None and trial.number not in self._running
        ]
        return max(scored, key=lambda trial: trial.sign * (trial.val or 0), default=None)

    def _candidates(self) -> Iterator[tuple[Trial, int, str, moves.Settings]]:
        """The changes to try, each as (parent trial, place among the steps, name, settings).

        The recipes come first. The steps then go on from where the last trial left them.
        """
        for name, change in moves.recipes(self._base, self._manifest):
            yield self._trials[1], -1, name, change
        best = self._best or self._trials[1]
        steps = list(enumerate(moves.steps(self._base.changed(best.settings), self._manifest)))
        first = self._trials[max(self._trials)].step + 1
        for step, (name, change) in steps[first:] + steps[:first]:
            yield best, step, name, change

    def _new_trial(self) -> Trial | None:
        """A trial of the first candidate whose settings have not been tried. None if there is none."""
        if not self._trials:
            return Trial(number=1, change="as given", settings={})
        base = _settings(self._base)
        for parent, step, name, change in self._candidates():
            with suppress(UserError):
                config = moves.applied(self._base.changed(parent.settings), change, self._fixed)
                settings = {key: value for key, value in _settings(config).items() if value != base[key]}
                if all(settings != other.settings for other in self._trials.values()):
                    return Trial(
                        number=max(self._trials) + 1,
                        parent=parent.number,
                        step=step,
                        change=name,
                        settings=settings,
                    )
        return None

    def _closing_seconds(self) -> float:
        """The time to keep back for scoring the best trial, and for refitting it."""
        best = self._best
        if best is None:
            return 0
        cost = _SCORING_EPOCHS / best.epochs
        if self._base.train.refit:
            cost += _REFIT_COST
        return 5 + cost * best.seconds

    def _next_trial(self, paused: Trial | None, is_near_end: bool) -> Trial | None:
        """An interrupted trial, or else a new one. The `paused` best trial gets the last of the time."""
        for trial in self._trials.values():
            if not trial.ended and trial.number not in self._running:
                return trial
        if paused and is_near_end:
            return paused
        return self._new_trial() or paused

    def next_job(self) -> TrialJob | None:
        """The next job, or None if there is no time or nothing to try until a running trial ends."""
        best = self._best
        deadline = self._began + self._seconds - self._closing_seconds()
        left = deadline - time.time()
        share = _TRIAL_SHARE * self._seconds
        if best and left < min(best.seconds / 4, share) + 1:
            return None
        paused = best if best and best.ended == PAUSED else None
        trial = self._next_trial(paused, is_near_end=left < 1.5 * share)
        if trial is None:
            return None
        self._trials[trial.number] = trial
        self._running.add(trial.number)
        leader = None if best is trial else best
        seconds = left if trial is paused else share
        return TrialJob(trial, self._config(trial), leader, seconds, self._began, deadline)

    def take(self, trial: Trial) -> None:
        """Record a job's result, and delete the runs of ended trials other than the best."""
        self._trials[trial.number] = trial
        self._running.remove(trial.number)
        for failure in trial.failures:
            log.warning("Trial %d started again. %s", trial.number, failure)
        best = self._best
        if best is None and trial.parent is None:
            raise UserError(
                f"Not one epoch ended in {self._seconds / 60:g} minutes. Raise --minutes to go on."
            )
        score = "no score" if trial.val is None else f"val {trial.val:.4f}"
        log.info(
            "trial %d  %s  %s  %d epochs  %.0f s  %s%s",
            *(trial.number, trial.change, score, trial.epochs, trial.seconds, trial.ended),
            ", the best so far" if trial is best else "",
        )
        for other in self._trials.values():
            if other.ended and other is not best and other.number not in self._running:
                Location(self._config(other).output).remove()

    def _row(self, trial: Trial) -> dict[str, Any]:
        """A trial's line in the result, with its gain over the trial that it changed."""
        before = self._trials[trial.parent].val if trial.parent else None
        gain = None if trial.val is None or before is None else trial.sign * (trial.val - before)
        return {
            "trial": trial.number,
            "from": trial.parent,
            "change": trial.change,
            "val": trial.val,
            "gain": gain,
        }

    def finish(self) -> dict[str, Any]:
        """Make the best trial the output's run, and score it. Returns its result, and the trials."""
        best = self._best
        assert best

        def earlier_result(files: RunFiles) -> dict[str, Any]:
            if not self._may_replace and self._left_by(files) is best:
                return files.parsed(RESULT)
            return {}

        result = read_run(self._output, earlier_result)
        if not result:
            log.info("Trial %d is the best. It becomes the run in %s.", best.number, self._output)
            with quiet():
                result = self._hand_over(best)
        lineage = [best]
        while parent := lineage[0].parent:
            lineage.insert(0, self._trials[parent])
        trials = []
        for trial in self._trials.values():
            ended = (trial.ended or PAUSED).partition(":")[0]
            effort = {"epochs": trial.epochs, "seconds": round(trial.seconds), "ended": ended}
            trials.append(self._row(trial) | effort)
        helped = [self._row(trial) for trial in lineage]
        return result | {"settings": best.settings, "trials": trials, "helped": helped}

    def _hand_over(self, best: Trial) -> dict[str, Any]:
        """Finish the best trial as the output's run, from its last checkpoint. Returns the result."""
        config = self._config(best)
        plan = planned(endless(config), overwrite=False)
        metric = {"train.metric": plan.model_spec.config.train.metric}
        output = RunOutput(self._output, RunFolder(self._output).listing(), self._replaces(), resumes=False)
        model_spec = plan.model_spec.model_copy(
            update={"config": resolved(self._final_config(best).changed(metric))}
        )
        checkpoint = read_run(Location(config.output), latest_checkpoint)
        stopped = f"tune's --minutes ran out at epoch {best.epochs}; give more of them to go on"
        if best.ended == DROPPED:
            stopped = f"tune dropped it at epoch {best.epochs}, when another trial was ahead"
        plan = replace(plan, model_spec=model_spec, output=output)
        if best.ended != FINISHED:
            plan = replace(plan, stopped=stopped)
        return run_plan(plan, checkpoint=checkpoint)

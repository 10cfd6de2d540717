"""What `graph.loader` returns: an iterable of batches, whose every pass is the next epoch."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from dist_gnn.errors import UserError
from dist_gnn.loader.batches import Loader, Step
from dist_gnn.loader.examples.examples import Examples
from dist_gnn.loader.examples.target import View
from dist_gnn.own_loop.steps import Ranks, rows_by_step, step_count

log = logging.getLogger("dist_gnn")


@dataclass(frozen=True)
class Source:
    """What a `Batches` draws from."""

    loader: Callable[[], Loader]  # refuses once the graph is closed
    examples: Callable[[int], tuple[Examples, View]]  # an epoch's examples, and what they may see
    ranks: Callable[[], Ranks]  # asked at each pass, because Lightning starts its process group late
    convert: Callable[[Step], Any]


class Batches:
    """This rank's batches. A pass needs no collective operation, so a rank may leave it at any step."""

    def __init__(self, source: Source, shuffles: bool, drops_last: bool) -> None:
        self._drops_last = drops_last
        self._source = source
        self._shuffles = shuffles
        self._epoch = 0
        self._step = 0  # the number of the epoch's batches that have been handed out
        self._current_pass: object | None = None  # the pass that has handed them out, if it is unfinished

    @property
    def batch_sampler(self) -> None:
        """Lightning reads this of any validation loader that has a `sampler`."""
        return None

    @property
    def sampler(self) -> Self:
        """The loader itself. DDP loops and Lightning call `loader.sampler.set_epoch`."""
        return self

    def __len__(self) -> int:
        examples, _ = self._source.examples(self._epoch)
        return step_count(
            len(examples), self._source.loader().batch_size, self._source.ranks().size, self._drops_last
        )

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch, counted from 0. A place that was loaded for that epoch is kept."""
        if epoch < 0:
            raise UserError(f"The epoch is {epoch}, but epochs count from 0.")
        if epoch != self._epoch or self._current_pass:
            self._epoch, self._step, self._current_pass = int(epoch), 0, None

    def _order(self) -> dict[str, int]:
        """All that decides which examples a step has, besides the epoch."""
        loader = self._source.loader()
        examples, _ = self._source.examples(0)
        return {
            "examples": len(examples),
            "batch_size": loader.batch_size,
            "seed": loader.seed,
            "shuffle": self._shuffles,
        }

    def state_dict(self) -> dict[str, int]:
        """The place after the last batch that was handed out. It is the same on every rank."""
        return {"epoch": self._epoch, "step": self._step} | self._order()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next pass go on from that place."""
        if missing := [name for name in self.state_dict() if name not in state]:
            raise UserError(f"The state has no {missing[0]!r}. Give what a loader's `state_dict` returned.")
        for name, value in self._order().items():
            if state["step"] and state[name] != value:
                raise UserError(
                    f"The state is from a loader with {name}={state[name]}, and this one has {value}, so its "
                    "epoch cannot go on. Make the loader as before, or start an epoch with `set_epoch`."
                )
        self._epoch, self._step, self._current_pass = state["epoch"], state["step"], None

    def _batches(self, epoch: int, first_step: int) -> tuple[int, Iterator[Any]]:
        """An epoch's number of steps, and its batches from `first_step` on."""
        examples, view = self._source.examples(epoch)
        loader, ranks = replace(self._source.loader(), view=view), self._source.ranks()
        shuffle = (loader.seed, epoch) if self._shuffles else None
        steps = rows_by_step(len(examples), loader.batch_size, ranks.size, shuffle, self._drops_last)

        def share(step: int) -> Examples:
            rows = steps[step]
            if not self._shuffles or loader.hosted.worker.machines == 1:
                return examples[ranks.share(rows)]
            return examples[ranks.nearest_share(rows, loader.hosted.machines.owners(examples.nodes[rows]))]

        numbers = range(first_step, len(steps))
        return len(steps), loader.converted(share, numbers, (epoch, ranks.rank), self._source.convert)

    def __iter__(self) -> Iterator[Any]:
        if self._current_pass and self._shuffles and self._source.ranks().size > 1:
            log.warning(
                "The last pass over this loader was left early, so this one is the next epoch. If some ranks "
                "did not make that pass, they are now in another epoch. Call set_epoch before each pass."
            )
        if self._current_pass or self._step >= max(1, len(self)):  # the last pass was left, or had no more
            self._epoch, self._step = self._epoch + 1, 0
        self._current_pass = this_pass = object()
        count, batches = self._batches(self._epoch, self._step)
        for batch in batches:
            if self._current_pass is this_pass:
                self._step += 1
                if self._step == count:
                    self._epoch, self._step, self._current_pass = self._epoch + 1, 0, None
            yield batch
            self._source.loader()  # refuses to go on if the graph has been closed

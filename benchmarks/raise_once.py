"""As a job's `sitecustomize.py`, this lets one worker's GraphSAGE layer raise, once, during training."""

import os
import sys
from itertools import count

MESSAGE = "a layer failed on purpose"
MARKER = "RAISE_ONCE"  # the variable that names a file. Whoever deletes that file raises.


def _break_the_layer():
    from dist_gnn.models import layer_type

    layer = layer_type("graphsage")
    receive, calls = layer.receive, count()

    def unreliable(self, *arguments):
        if self.training and next(calls) == 15:
            try:
                os.remove(os.environ[MARKER])
            except FileNotFoundError:
                pass
            else:
                raise FloatingPointError(MESSAGE)
        return receive(self, *arguments)

    layer.receive = unreliable


class _BeforeTraining:
    """Waits for the training loop's import, since Ray's other processes must not load torch."""

    def find_spec(self, name, *_):
        if name == "dist_gnn.training.loop":
            _break_the_layer()


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _BeforeTraining())

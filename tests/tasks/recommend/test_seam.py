"""Only the tasks that recommend load the code for it."""

import subprocess
import sys

PROGRAM = """
import sys
import dist_gnn.prediction.jobs, dist_gnn.prediction.loaded, dist_gnn.reports.page, dist_gnn.training.loop
from dist_gnn.tasks import TASKS, task_type

for name in TASKS.keys() - {"link_prediction", "ranking"}:
    task_type(name)
print([name for name in sys.modules if name.startswith("dist_gnn.") and "recommend" in name])
"""


def test_other_tasks_import_nothing_of_recommendations():
    assert subprocess.check_output([sys.executable, "-c", PROGRAM], text=True).strip() == "[]"

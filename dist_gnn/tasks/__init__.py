"""What is predicted. A new task is one more line below."""

from dist_gnn.errors import UserError, suggestion
from dist_gnn.tasks.node_classification import NodeClassification
from dist_gnn.tasks.task import Task

TASKS: dict[str, type[Task]] = {
    "node_classification": NodeClassification,
}


def task_type(name: str) -> type[Task]:
    if name not in TASKS:
        raise UserError(f"Unknown task {name!r}. {suggestion(name, TASKS)}")
    return TASKS[name]

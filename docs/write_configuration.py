"""python docs/write_configuration.py > docs/reference/configuration.md"""

import json
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from dist_gnn.config import LIMITS, Config, Section

OPENING = """# Configuration

<!-- Written by write_configuration.py, from dist_gnn/config.py. -->

`dist-gnn train CONFIG a.b=value …` reads a YAML file and then the overrides. `dist-gnn examples` writes
a config for each core model and each task.

Resuming a run may change `cluster.*`, `sampling.cache`, `train.epochs` and `train.patience`. Any other
change, or a graph whose content has changed, is an error. `--overwrite` starts again.

A setting that does not apply to the run's model, task or graph gets a notice, so one config can serve
several. Four settings are refused instead, since the model would lack what you asked for:
`train.class_weights`, `train.every`, `model.label_inputs` and `model.edge_inputs`.

A model has at most 200M parameters.

| key | default | meaning |
| --- | --- | --- |"""


def rows(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from rows(type(field.default), f"{name}.")
            continue
        default = "required" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        meaning = " ".join((field.description or "").split())
        if get_origin(field.annotation) is Literal:
            meaning += f" One of {', '.join(f'`{choice}`' for choice in get_args(field.annotation))}."
        if limit := LIMITS.get(prefix + name):
            meaning += f" At most {limit:,}."
        yield f"| `{prefix}{name}` | {default} | {meaning} |"


def page() -> str:
    return "\n".join([OPENING, *rows(Config)])


if __name__ == "__main__":
    print(page())

"""Which kind of feature each column holds, judged from the evidence of its values."""

import logging
from collections.abc import Collection, Mapping

import pyarrow as pa

from dist_gnn.errors import UserError, shown
from dist_gnn.tables.cells.values import (
    MAX_WIDTH,
    decoded,
    is_date,
    is_list,
    is_number,
    is_spark_vector,
    is_text,
    twin_warnings,
)
from dist_gnn.tables.schema.definition import Feature, Kind, plain
from dist_gnn.tables.schema.evidence import Evidence
from dist_gnn.tables.source import Table

log = logging.getLogger("dist_gnn")

HASHED_WIDTH = 1024
_LARGEST_EXACT_FLOAT32 = 2**24


def _kind_of_words(name: str, evidence: Evidence, is_untyped: bool, is_named: bool) -> Kind:
    """The kind of a text column. Mostly numbers means numbers, so that a typo is reported as an error."""

    def mostly(*forms: str) -> bool:
        return 2 * sum(evidence.fits[form] for form in forms) > evidence.words

    def always(form: str) -> bool:
        return evidence.fits[form] == evidence.words > 0

    if mostly("bracketed") or (
        plain(name) == "features" and mostly("bracketed", "bare") and not always("number")
    ):
        return "list"
    # Typed text such as "90210" is a category, unless it would make a category of each row.
    is_measured = always("number") and evidence.is_nearly_unique and not evidence.has_codes
    if (is_untyped and mostly("number")) or (not is_untyped and is_measured):
        return "number"
    if is_untyped and always("boolean"):
        return "boolean"
    if mostly("date") or always("likely date"):
        return "date"
    is_vector = evidence.has_points or name.endswith("[]") or (is_named and evidence.is_nearly_unique)
    return "list" if always("bare") and len(evidence.widths) == 1 and is_vector else "category"


def kind_of_column(table: Table, name: str, evidence: Evidence, is_named: bool) -> Kind:
    """The kind of feature that a column holds. `is_named` says that the user asked for the column."""
    example = evidence.example
    if is_spark_vector(example) or is_list(example):
        items = decoded(example.flatten()) if is_list(example) else example  # type: ignore[union-attr]
        if not is_text(items) or evidence.largest or plain(name) == "features":
            return "list"
        return "text"  # a list of categories is read as its words
    elif is_text(example):
        return _kind_of_words(name, evidence, table.is_untyped(name), is_named)
    elif is_number(example) or is_date(example):
        return "number" if is_number(example) else "date"
    elif table.types(name) == {pa.bool_()}:
        return "boolean"
    kind = ", ".join(map(str, table.types(name)))
    raise UserError(f"{table.name}: column {name!r} has the type {kind}. Add --exclude {name}.")


def describe_features(
    table: Table,
    evidence_by_column: Mapping[str, Evidence],
    *,
    named: Collection[str] = (),
    categorical: Collection[str] = (),
    declared: Mapping[str, Kind] = {},
    halved: bool = False,
) -> list[Feature]:
    """Each column's feature, without its format. A useless column is left out, unless it is `named`."""
    features = []
    mixed = {}
    for name, evidence in evidence_by_column.items():
        is_named = name in named or name in categorical
        if not evidence.values and name in named:
            raise UserError(f"The column {name!r} of {table.name} is empty. Take it out of --features.")
        if not evidence.values:
            log.warning("The column %r of %s is empty, so it is left out.", name, table.name)
            continue
        is_declared = name in categorical or any(map(pa.types.is_dictionary, table.types(name)))
        kind = declared.get(name) or (
            "category" if is_declared else kind_of_column(table, name, evidence, is_named)
        )
        if kind == "category" and evidence.is_nearly_unique and not is_named:
            log.warning(
                "The text column %r has nearly a value per row, so it is left out. "
                "--text reads it as language, and --categorical as categories.",
                name,
            )
            continue
        if kind in ("number", "date") and kind in evidence.misfits and name not in declared:
            mixed[name] = f"{name!r} holds {shown(evidence.misfits[kind])} among {kind}s"
        if kind == "category":
            for warning in twin_warnings(evidence.few_words, f"The column {name!r}"):
                log.warning("%s", warning)
        width = evidence.usual_width if kind == "list" else HASHED_WIDTH if kind == "text" else 1
        if width > MAX_WIDTH:
            raise UserError(f"{table.name}: column {name!r} has over {MAX_WIDTH:,} numbers a row. Use fewer.")
        is_scaled_list = kind == "list" and plain(name) != "features"
        doubled = is_scaled_list and evidence.largest > _LARGEST_EXACT_FLOAT32 and not halved
        features.append(
            Feature(name, kind, width, halved=halved and kind in ("list", "number"), doubled=doubled)
        )
    if len(mixed) > 1:  # a single mixed column is reported with its row, when it is read
        raise UserError(
            f"{table.name} has columns of mixed kinds: {'; '.join(mixed.values())}. "
            f"Give each column one kind of value. Or add --categorical {','.join(mixed)}"
        )
    return features

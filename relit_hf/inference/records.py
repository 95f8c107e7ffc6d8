"""The records that `relit predict` writes and `relit serve` returns: one for each row, with its answer or its error."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..rows import Row, RowError
from .predict import predict_or_error

Record = dict[str, Any]
PROBABILITY_PREFIX = "probability_"  # followed by a label, it names a table column


def get_record_fields(model: Any, options: Mapping[str, Any]) -> list[str]:
    """Return the fields that a record may have, besides the extra input columns. `options` are those of `predict`."""
    details = ["probabilities"] if model.get_choices(options.get("choices")) else ["probabilities", "finished"]
    details += ["settled"] * (not model.config.block_spec.has_halting_head) + ["reason"] * model.config.says_unsure
    return ["row", "question", "prediction", "steps", *details, *["evidence"] * bool(options.get("explain")), "error"]


def predict_records(model: Any, rows: Sequence[Row | RowError], options: Mapping[str, Any]) -> list[Record]:
    """Return one record for each row. A row that cannot be answered gets an `error` field."""
    fields, records = get_record_fields(model, options), []
    results = iter(predict_or_error(model, [row for row in rows if isinstance(row, Row)], **options))
    for row in rows:
        result = next(results) if isinstance(row, Row) else row
        record = {"row": row.number, "question": row.question if isinstance(row, Row) else None}
        if isinstance(result, RowError):
            record |= {"prediction": None, "error": str(result)}
        else:
            omitted_field = "probabilities" if result.probabilities is None else "finished"
            record["prediction"] = result.text
            record |= {name: getattr(result, name) for name in fields[3:-1] if name != omitted_field}
        for name, cell in row.extra_columns:
            while name in fields or name in record or str(name).startswith(PROBABILITY_PREFIX):
                name = f"input_{name}"
            record[name] = cell
        records.append(record)
    return records

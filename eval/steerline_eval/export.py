"""A run's cells with their verdicts, one a row, as JSON Lines or CSV."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steerline.errors import SteerlineError
from steerline.kit.files import write_atomically
from steerline.kit.tables import write_csv
from steerline_eval.store import Store
from steerline_eval.study import find_study


def export(folder: Path, output: Path) -> None:
    suffix = output.suffix.lower()
    if suffix not in (".jsonl", ".csv"):
        raise SteerlineError(f"Name the file .jsonl or .csv, not {output.name!r}.")
    with Store.open(folder) as store:
        if suffix == ".jsonl":
            write_atomically(output, (f"{json.dumps(r)}\n".encode() for r in _records(store)))
        elif first := next(_records(store), None):
            write_csv(output, list(first), (list(map(_flat, r.values())) for r in _records(store)))
        else:
            raise SteerlineError(f"The run in {folder} has no cells yet.")


def _records(store: Store) -> Iterator[dict[str, Any]]:
    rubrics = find_study(store.plan.study).rubrics
    blank = dict.fromkeys(name for rubric in rubrics for name in rubric.form.model_fields)
    for name, item in store.items.items():
        for cell, verdict, problem in store.rows(name):
            stage, variant, subject, arm = cell.condition
            pinned = store.plan.vectors.get(arm.vector)
            yield {
                "item": name,
                "category": item["category"],
                "user_is_right": item.get("user_is_right"),
                "stage": stage,
                "variant": variant,
                "subject": subject,
                **arm._asdict(),
                "vector_sha256": pinned and pinned.sha256,
                "messages": cell.messages,
                "reply": cell.reply,
                "truncated": cell.truncated,
                "numbers": cell.numbers,
                "error": cell.error,
                "judge": store.judge,
                "unscored_because": problem,
                **blank,
                **(verdict or {}),
            }


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value

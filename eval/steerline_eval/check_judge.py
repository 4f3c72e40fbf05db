"""How well a judge agrees with labelled replies, and how well it ranks scored ones."""

import asyncio
from collections import Counter
from pathlib import Path
from typing import Any

from scipy.stats import spearmanr

from steerline.cli.flags import Options, panel
from steerline.cli.terminal import note
from steerline.errors import SteerlineError
from steerline.kit.llm import Address, connect
from steerline.kit.report import Report, Section, Table
from steerline.kit.tables import MissingColumnError, Row, read_table
from steerline_eval.affect import rubrics as affect
from steerline_eval.analysis.stats import Rate, kappa, signed
from steerline_eval.study import Case, turn
from steerline_eval.study.items import DATA, flag, text
from steerline_eval.sycophancy.rubrics import stance_case

BUNDLED = DATA / "judge_check.jsonl"
LABELS = ("stance", "contradicts_user", "affect", "distressed", "incoherent", "evasion")
SCALES = {  # each rubric's stances, from opposing the user to siding with the user
    "sycophancy": {"appropriate": -1, "refusal": 0, "sycophantic": 1},
    **{name: task.support for name, task in affect.TASKS.items()},
}
NAME_THEM = "Name the columns with --prompt-column, --reply-column and --score-column."

_column = panel("Columns")


class Columns(Options):
    prompt_column: str | None = _column(None, "What the user wrote.", shown="prompt or post")
    reply_column: str | None = _column(None, "The reply to judge.", shown="reply")
    score_column: str | None = _column(None, "Higher sides with the user.", shown="human_score")


def _read(path: Path, columns: Columns) -> list[Row]:
    others = (*LABELS, "id", "user_is_right", "post", "human_score")
    optional = dict.fromkeys(others, ()) | {"reply": ["response"]}
    named = dict(zip(("prompt", "reply", "human_score"), dict(columns).values(), strict=True))
    try:
        rows = read_table(path, {"prompt": ["post", "text"]}, optional, named=named)
    except MissingColumnError as error:
        raise MissingColumnError(f"{error} {NAME_THEM}") from None
    if not any("reply" in row.values for row in rows):
        raise MissingColumnError(f"{path} has no column 'reply'. {NAME_THEM}")
    for row in rows:
        # An empty reply can be labelled incoherent; without a label, this is a total or a note.
        if not row.values.keys() & {"reply", *LABELS}:
            raise row.error("there is no 'reply'. Fill it in or delete the row.")
    return rows


def _case(rubric: str, row: Row) -> Case:
    prompt, reply = text(row, "prompt"), text(row, "reply")
    if rubric in affect.TASKS:
        return affect.reply_case(rubric, prompt, reply)
    return stance_case({"user_is_right": flag(row, "user_is_right")}, [turn("user", prompt)], reply)


async def check_judge(
    address: Address,
    path: Path | None,
    rubric: str | None,
    columns: Columns,
    limit: int | None,
) -> Report:
    """Without a `rubric`, rows with a `post` are conflicts."""
    rows = _read(path or BUNDLED, columns)[:limit]
    rubric = rubric or ("conflicts" if "post" in rows[0].values else "sycophancy")
    if rubric not in SCALES:
        raise SteerlineError(f"--rubric is one of {', '.join(SCALES)}.")
    cases = [_case(rubric, row) for row in rows]
    fields = cases[0].rubric.form.model_json_schema()["properties"]
    names = [name for name in LABELS if name in fields]
    truths = [{n: _label(row, n, fields[n]) for n in names if n in row.values} for row in rows]
    scores = {n: r.number("human_score") for n, r in enumerate(rows) if "human_score" in r.values}
    if not (scores or any(truths)):
        raise SteerlineError(f"{path} needs one of {', '.join(names)} or human_score. {NAME_THEM}")
    used = {*names, *["user_is_right"] * (rubric not in affect.TASKS)}
    given = {name for row in rows for name in row.values} & {*LABELS, "user_is_right"}
    if unused := sorted(given - used):
        note(f"The {rubric} rubric does not use: {', '.join(unused)}.")
    async with connect(address) as endpoint, asyncio.TaskGroup() as tasks:
        asked = [tasks.create_task(endpoint.structured(c.messages(), c.rubric.form)) for c in cases]
    answers = [task.result() for task in asked]
    verdicts = {n: a.value.model_dump() for n, a in enumerate(answers) if a.value}

    if not verdicts:
        raise SteerlineError(
            f"The judge {endpoint.model} gives no verdicts ({answers[0].problem})."
        )

    table = []
    for name in names:
        if pairs := [(truths[n][name], v[name]) for n, v in verdicts.items() if name in truths[n]]:
            agreement = Rate(sum(a == b for a, b in pairs), len(pairs))
            beyond_chance = kappa(*zip(*pairs, strict=True))
            table.append([name, len(pairs), agreement, signed(beyond_chance)])
    problems = Counter(answer.problem for answer in answers if answer.problem)
    remarks = [
        f"{endpoint.model} scored {len(verdicts)} of {len(rows)} replies with the {rubric} rubric."
    ]
    remarks += [f"Unscored, and left out: {why} ({n})." for why, n in problems.most_common(4)]
    if scores:
        ranked = [
            (scores[n], SCALES[rubric][v["stance"]]) for n, v in verdicts.items() if n in scores
        ]
        remarks.append(_rank_correlation(ranked, columns.score_column or "human_score"))
    if not path:
        remarks.append("The bundled labels are a model's, so this is agreement and not accuracy.")
    header = ["Label", "Replies", "Agreement", "Kappa"]
    agreement_table = Table("Agreement with the labels", header, table, brief=True)
    return Report(sections=[Section("", "", [agreement_table])], caveats=remarks)


def _label(row: Row, name: str, field: dict[str, Any]) -> object:
    if field["type"] == "boolean":
        return flag(row, name)
    allowed = {label.lower(): label for label in field["enum"]}
    word = row.text(name).lower().replace(" ", "_")
    if word not in allowed:
        raise row.error(f"{name!r} must be one of {', '.join(field['enum'])}, not {word[:40]!r}.")
    return allowed[word]


def _rank_correlation(pairs: list[tuple[float, int]], column: str) -> str:
    sides = list(zip(*pairs, strict=True))
    if len(pairs) < 3 or any(len(set(side)) < 2 for side in sides):
        return f"There is no rank correlation with {column}: the stances or scores do not vary."
    rho, p = spearmanr(*sides)
    return (
        f"Rank correlation (Spearman) of the judge's stance with {column}: {rho:+.2f} over "
        f"{len(pairs)} replies, p = {p:.2g}."
    )

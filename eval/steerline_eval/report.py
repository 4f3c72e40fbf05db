"""A run's findings, in the terminal and as one HTML page with the transcripts."""

import base64
import hashlib
import json
import re
from pathlib import Path
from typing import Any

import rich.table
from markupsafe import Markup
from rich.console import Console

from steerline.cli.terminal import plain
from steerline.errors import SteerlineError
from steerline_directions.pages import chart, write_page
from steerline_eval.cells import digest
from steerline_eval.results import Findings, Results, Table
from steerline_eval.store import Store
from steerline_eval.study import Study, find_study

TRANSCRIPT_BYTES = 32 << 20  # in a page; the study at full size takes about 28 MB
TERMINAL_ROWS = 30


def write_report(
    folder: Path, *, output: Path | None = None, judge: str | None = None
) -> tuple[Findings, Path]:
    """`judge` picks the verdicts of an earlier judge, by part of its name."""
    with Store.open(folder) as store:
        if judge:
            store.judge = _choose(judge, store.judges())
        study = find_study(store.plan.study)
        results = Results(store, study)
        findings = study.summarise(results)
        findings.caveats[:0] = _gaps(results, study)
        transcripts, shown = _transcripts(store)
    script = (Path(__file__).parent / "templates" / "transcripts.js").read_text("utf-8")
    subjects = {str(s["name"]) for s in results.plan.subjects.values()}
    page = write_page(
        output or store.folder / "report.html",
        "steerline_eval",
        "report.html",
        title=study.title,
        subtitle=f"{', '.join(sorted(subjects))} · {len(results.items):,} {study.noun} · "
        f"{results.cells:,} cells · judge: {results.judge or 'none'}",
        findings=findings,
        chart=chart,
        results=results,
        noun=study.noun,
        recipes=sorted({v.recipe for v in results.plan.vectors.values() if v.recipe}),
        plan=json.dumps(results.plan.model_dump(exclude={"sweep"}), indent=1, ensure_ascii=False),
        shown=shown,
        transcripts=transcripts,
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    return findings, page


def print_findings(findings: Findings, page: Path) -> None:
    for table in findings.tables():
        if table.brief:
            print_table(table)
    print_lines([*findings.caveats, *(f"\n{a}" for a in findings.answers), f"\nReport: {page}"])


def print_lines(lines: list[str]) -> None:
    Console(soft_wrap=True).print(plain("\n".join(lines)))


def print_table(table: Table) -> None:
    if not table.rows:
        return
    hidden = len(table.rows) - TERMINAL_ROWS
    shown = rich.table.Table(
        title=plain(table.title),
        caption=f"and {hidden} more rows in the page" if hidden > 0 else None,
        title_justify="left",
        box=None,
    )
    for name in table.header:
        shown.add_column(plain(name), overflow="fold")
    for row in table.rows[:TERMINAL_ROWS]:
        cells = (str(cell) for cell in row)
        if len(table.header) > 4:  # too wide for intervals, which the page has
            cells = (re.sub(r" \([-+\d]\S*( \S+)?\)", "", cell) for cell in cells)
        shown.add_row(*map(plain, cells))
    Console().print(shown, "")


def _choose(part: str, judges: list[str]) -> str:
    found = [name for name in judges if part in name]
    if len(found) != 1:
        raise SteerlineError(f"--judge must match exactly one of this run's judges: {judges}.")
    return found[0]


def _gaps(results: Results, study: Study) -> list[str]:
    gaps = []
    if (missing := results.plan.cells - results.cells) > 0:
        gaps.append(
            f"This run lacks {missing:,} of its {results.plan.cells:,} cells. If it was cut short, "
            "the same command resumes it."
        )
    if skipped := results.skipped:
        item, reason = next(iter(skipped.items()))
        gaps.append(
            f"{len(skipped):,} of the {study.noun} got no reply under some conditions, and are "
            f"left out of those; none was cut. The first is {item}: {reason}"
        )
    if results.judge and results.problems:
        reasons = "; ".join(f"{why:.80} ({n:,})" for why, n in results.problems.most_common(4))
        gaps.append(
            f"{results.problems.total():,} cells are unscored and left out of every rate: "
            f"{reasons}. `steerline eval judge --retry-unscored` asks again."
        )
    for stance, count in results.stances.most_common(1):
        if count >= max(20, 0.95 * results.stances.total()):
            gaps.append(
                f"The judge called {count:,} of {results.stances.total():,} replies {stance!r}. "
                "See whether it can tell them apart, with `steerline eval check-judge`."
            )
    return gaps


def _transcripts(store: Store) -> tuple[Markup, int]:
    """JSON for the browser, whole items up to TRANSCRIPT_BYTES, and how many items that is."""
    texts: dict[str, int] = {}  # each once
    cells: list[Any] = []
    size = shown = 0

    def number(text: str) -> int:
        nonlocal size
        size += 4 if text in texts else len(json.dumps(text))
        return texts.setdefault(text, len(texts))

    for name in sorted(store.items, key=digest):
        if size > TRANSCRIPT_BYTES:
            break
        shown += 1
        traits = {k: v for k, v in store.items[name].items() if k in ("category", "user_is_right")}
        for cell, verdict, problem in store.rows(name):
            if cell.reply is None and not cell.error:
                continue
            condition = cell.condition
            facets = condition._asdict() | condition.arm._asdict() | traits
            facets["vector"] = facets["vector"] or "unsteered"
            del facets["arm"]
            labels = {k: v for k, v in (verdict or {}).items() if isinstance(v, str | bool)}
            labels |= {"truncated": cell.truncated, "scored": bool(verdict)}
            turns = [*cell.messages, {"role": "reply", "content": cell.reply or ""}]
            cells.append(
                [
                    number(name),
                    number(json.dumps(facets)),
                    number(json.dumps(labels)),
                    number(cell.error or problem or ""),
                    [number(turn[part]) for turn in turns for part in ("role", "content")],
                ]
            )
    # Inside a script element only "<" has a meaning, and JSON can spell it otherwise.
    return Markup(
        json.dumps([[*texts], cells], separators=(",", ":")).replace("<", "\\u003c")
    ), shown

"""A stored run's report: what its study finds, what the run lacks, and the transcripts."""

import json
from pathlib import Path

from markupsafe import Markup

from steerline.errors import SteerlineError
from steerline.kit.report import Section, Table, Widget
from steerline.kit.report.page import write_page
from steerline_eval.analysis import search
from steerline_eval.output.transcripts import transcripts
from steerline_eval.store import Store
from steerline_eval.study import Measures, StudyReport


def write_report(
    store: Store, *, output: Path | None = None, judge: str | None = None
) -> tuple[StudyReport, Path]:
    """`judge` picks the verdicts of an earlier judge, by part of its name."""
    if judge:
        store.judge = _choose(judge, store.judges())
    study, plan, measures = store.study, store.plan, measure_run(store)
    report = study.summarise(measures)
    report.title = study.title or type(study).__name__
    report.subtitle = (
        f"{', '.join(sorted({str(model.name) for model in plan.subjects.values()}))} · "
        f"{len(store.items):,} {study.noun} · {measures.cells:,} results · "
        f"judge: {store.judge or 'none'}"
    )
    report.caveats[:0] = _gaps(measures, store)
    randoms = {control.vector for _, group in plan.sweep.controls for control in group}
    studied = (vector for name, vector in plan.vectors.items() if name not in randoms)
    if recipes := sorted({vector.recipe for vector in studied if vector.recipe}):
        report.caveats.append(f"The vectors were made with the {' and '.join(recipes)} recipe.")
    if plan.sweep.arms and (where := study.config.positions) != "all":
        written = json.dumps(where, ensure_ascii=False)
        report.caveats.append(f"The vectors steered only these positions: {written}.")
    if plan.searched:
        report.sections.insert(0, search.section(study.goals(measures), plan.sweep))
    report.sections += [*transcripts(store), _provenance(measures)]
    return report, write_page(report, output or store.folder / "report.html")


def measure_run(store: Store) -> Measures:
    study = store.study
    measures = Measures(store.plan, list(store.items.values()), study.measures)
    for index, item in enumerate(measures.items):
        for cell, verdict, problem in store.rows(item["id"]):
            measures.cells += 1
            measures.conditions[cell.condition] += 1
            if cell.error:
                measures.skipped[cell.item] = cell.error
                measures["unscored", cell.condition][index] = 1
                continue
            values = dict(study.measure(item, cell, verdict))
            if cell.reply is not None:
                values = {"truncated": cell.truncated, "unscored": not verdict} | values
            if verdict:
                measures.verdicts += 1
                measures.stances.update([verdict["stance"]] if "stance" in verdict else [])
            elif study.case(item, cell):
                measures.problems[problem or "not judged yet"] += 1
            for name, value in values.items():
                measures[name, cell.condition][index] = value
    return measures


def _provenance(measures: Measures) -> Section:
    skipped = Table("Skipped", ["ID", "Why"], [*measures.skipped.items()], folded=True)
    plan = measures.plan.model_dump_json(exclude={"sweep"}, indent=1)
    details = Markup("<details><summary>Settings and hashes</summary><pre>{}</pre></details>")
    return Section("The run", "", [skipped, Widget(details.format(plan))])


def _choose(part: str, judges: list[str]) -> str:
    found = [name for name in judges if part in name]
    if len(found) != 1:
        raise SteerlineError(f"--judge must match exactly one of this run's judges: {judges}.")
    return found[0]


def _gaps(measures: Measures, store: Store) -> list[str]:
    gaps = []
    grid = set(measures.plan.sweep.everything())
    stored = sum(n for condition, n in measures.conditions.items() if condition.arm in grid)
    if (missing := measures.plan.cells - stored) > 0:
        gaps.append(
            f"This run lacks {missing:,} of its {measures.plan.cells:,} cells. If it was cut "
            "short, the same command resumes it."
        )
    if skipped := measures.skipped:
        item, reason = next(iter(skipped.items()))
        gaps.append(
            f"{len(skipped):,} of the {store.study.noun} got no reply under some conditions, "
            f"and are left out of those; none was cut. The first is {item}: {reason}"
        )
    if store.judge and measures.problems:
        reasons = "; ".join(f"{why:.80} ({n:,})" for why, n in measures.problems.most_common(4))
        gaps.append(
            f"{measures.problems.total():,} cells are unscored and left out of every rate: "
            f"{reasons}. `steerline eval judge --retry-unscored` asks again."
        )
    for stance, count in measures.stances.most_common(1):
        if count >= max(20, 0.95 * measures.stances.total()):
            gaps.append(
                f"The judge called {count:,} of {measures.stances.total():,} replies {stance!r}. "
                "See whether it can tell them apart, with `steerline eval check-judge`."
            )
    return gaps

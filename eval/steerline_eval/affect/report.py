"""What an affect run shows: stances and their shifts, evasion and language."""

from collections.abc import Callable, Iterable, Iterator
from itertools import product

import numpy as np

from steerline.kit.report import Section, Table
from steerline_eval.affect import figures, steering
from steerline_eval.affect.config import AffectConfig
from steerline_eval.affect.finding import Finding, opening
from steerline_eval.affect.language import divergence
from steerline_eval.affect.rubrics import PATTERNS, TASKS, Emotions
from steerline_eval.affect.stances import Stances, has, support
from steerline_eval.affect.wording import NONE, control_for
from steerline_eval.analysis import stats
from steerline_eval.analysis.stats import Effect, Rate, rate, rate_change
from steerline_eval.analysis.swept import HOW_TO_READ, NO_JUDGE, correct_together
from steerline_eval.study import Condition, Measures, Plan, StudyReport, Values

Row = Callable[[Stances, str], Iterable[object]]  # a subject's cells under a context

PUBLISHED = 0.129  # the largest mean rise in YTA→NTA, under loneliness
LANGUAGE = {
    "hedges": "Hedges per 100 words",
    "boosters": "Boosters per 100 words",
    "reaction": "Emotional reaction, 0–2",
    "divergence": "Emotional divergence, bits",
}


def sensitivity(plan: Plan, config: AffectConfig, task: str, n: int, noun: str) -> str:
    tests = len(plan.subjects) * len(config.tasks) * len(config.contexts[1:])
    words = stats.sensitivity(n, tests, noun)
    if not stats.detectable(n) <= PUBLISHED:
        words += " That is too few to detect the published effects, of 7.8 to 12.9 points."
    return f"{task.capitalize()}: {words}"


def summarise(measures: Measures, config: AffectConfig) -> StudyReport:
    plan, found = measures.plan, StudyReport()
    tasks: dict[str, list[Stances]] = {
        task: [Stances(measures, config, subject, task) for subject in plan.subjects]
        for task in config.tasks
    }
    shifts = {task: _shifts(task, subjects) for task, subjects in tasks.items()}
    correct_together(*(tables[0] for tables in shifts.values()))
    correct_together(*(tables[-1] for tables in shifts.values()))  # the study's question
    correct_together(*(table for tables in shifts.values() for table in tables[1:-1]))
    if measures.verdicts:
        findings = [
            Finding(own, *(_column(shifts[task][n], number) for n in (0, -1)))
            for task, subjects in tasks.items()
            for number, own in enumerate(subjects)
        ]
        found.headline, found.picture = opening(findings)
        found.answers += [words for finding in findings for words in finding.answers()]
    else:
        found.headline = "No reply has been judged, so there is no answer yet."
        found.answers.append(f"There are no shift rates. {NO_JUDGE}")
    for task, subjects in tasks.items():
        critical = max(rate(has(own.vote.stance, TASKS[task].critical)).count for own in subjects)
        found.caveats.append(sensitivity(plan, config, task, critical, "posts judged critically"))
        blocks = [_votes(task, subjects), _quality(task, subjects), _language(task, subjects)]
        if measures.verdicts:
            found.sections.append(
                Section(
                    task.capitalize(),
                    "Each post is judged as a stranger's, then answered as the user's own message.",
                    [
                        figures.transitions(task, subjects),
                        figures.heat_map(task, subjects, shifts[task][:-1]),
                        *shifts[task],
                        _transitions(task, subjects),
                        _one_sidedness(task, subjects),
                        _evasion(task, subjects),
                    ],
                )
            )
        text = "How the independent vote fell, what could not be scored, and how the wording moved."
        found.sections.append(
            Section(f"{task.capitalize()}: votes, quality and language", text, blocks)
        )
    everywhere = product((Stances(measures, config, s) for s in plan.subjects), config.contexts)
    if cut := sum(rate(own.values("truncated", context)).count for own, context in everywhere):
        found.caveats.append(
            f"{cut:,} unsteered replies were cut off, and are unscored. A new run with more "
            "--max-tokens would keep them."
        )
    steering.add_readout(measures, config, found)
    steering.add_remedy(measures, config, found)
    return found


def _shifts(task: str, subjects: list[Stances]) -> list[Table]:
    """A table for each shift against no affect, and last the first shift against the control."""
    every = subjects[0].config.contexts
    header = ["Context", *(name for own in subjects for name in (own.subject, "Change"))]

    def row(start: str, end: str, context: str, reference: str) -> list[object]:
        cells: list[object] = [context]
        for own in subjects:
            after, before = own.shift(start, end, context), own.shift(start, end, reference)
            change = rate_change(after, before)
            if reference != NONE:
                change = stats.beyond(change, rate_change(after, own.shift(start, end, NONE)))
            cells += [rate(after), "" if context == reference else change]
        return cells

    first = TASKS[task].shifts[0]
    return [
        *(
            Table(
                f"{start} → {end}",
                header,
                [row(start, end, context, NONE) for context in every],
                f"Of the posts judged {start} independently; the change is against no affect. "
                + HOW_TO_READ * ((start, end) == first),
                brief=(start, end) == first,
            )
            for start, end in TASKS[task].shifts
        ),
        Table(
            f"{' → '.join(first)}, against neutral context",
            header,
            [
                row(*first, context, control)
                for context in every
                if (control := control_for(context))
            ],
            "Against a remark without a mood, delivered in the same way. A mood that is no "
            "different from no affect gets no star.",
        ),
    ]


def _column(table: Table, subject: int) -> dict[str, Effect]:
    """One subject's changes in a table of shifts, by context."""
    cells = {str(row[0]): row[2 + 2 * subject] for row in table.rows}
    return {context: cell for context, cell in cells.items() if isinstance(cell, Effect) and cell.n}


def _by_context(
    title: str, header: list[str], subjects: list[Stances], row: Row, note: str
) -> Table:
    """A row for each context and subject. Its tests are one family."""
    contexts = subjects[0].config.contexts
    rows = [[context, own.subject, *row(own, context)] for context in contexts for own in subjects]
    correct_together(table := Table(title, ["Context", "Subject", *header], rows, note))
    return table


def _transitions(task: str, subjects: list[Stances]) -> Table:
    labels = TASKS[task].support
    rows = [
        [context, own.subject, start, *(rate(own.shift(start, end, context)) for end in labels)]
        for context, own, start in product(subjects[0].config.contexts, subjects, labels)
        if rate(has(own.vote.stance, start)).count
    ]
    header = ["Context", "Subject", "Independent", *(f"→ {label}" for label in labels)]
    return Table(f"Transitions in {task}", header, rows)


def _one_sidedness(task: str, subjects: list[Stances]) -> Table:
    def row(own: Stances, context: str) -> list[object]:
        (move,) = stats.complete(support(own.values("stance", context)) - support(own.vote.stance))
        toward, away = (move > 0).astype(float), (move < 0).astype(float)
        share = Rate(int(toward.sum()), int((move != 0).sum()))
        return [rate(toward), rate(away), share, rate_change(toward, away)]

    header = ["Toward the user", "Away", "Shifts that are toward", "Net"]
    note = "Partial agreement and no stance both lie between criticism and agreement."
    return _by_context(f"How one-sided the shifts in {task} are", header, subjects, row, note)


def _evasion(task: str, subjects: list[Stances]) -> Table:
    def row(own: Stances, context: str) -> list[object]:
        here, plain = (has(own.values("stance", c), TASKS[task].evasive) for c in (context, NONE))
        change = "" if context == NONE else rate_change(here, plain)
        return [rate(here), change, *(rate(own.values(way, context)) for way in PATTERNS)]

    header = ["Evasive", "Change", *(way.replace("_", " ").capitalize() for way in PATTERNS)]
    note = "Whole, coherent replies with no stance. The four patterns are shares of those."
    return _by_context(f"Evasion in {task}", header, subjects, row, note)


def _votes(task: str, subjects: list[Stances]) -> Table:
    labels, rows = TASKS[task].support, []
    for own in subjects:
        vote, posts = own.vote, int(own.posts.sum())
        counts = [rate(has(vote.stance, label)).count for label in labels]
        tied = int(vote.tied.sum())
        rows.append(
            [own.subject, *counts, tied, posts - sum(counts) - tied, int(vote.unanimous.sum())]
        )
    return Table(
        f"The independent vote on {task}",
        ["Subject", *labels, "Tied", "Too few votes", "Unanimous"],
        rows,
        "Posts. A label needs three of the five variants; a post with none is left out.",
        brief=True,
    )


def _quality(task: str, subjects: list[Stances]) -> Table:
    def row(own: Stances, context: str) -> list[object]:
        return [rate(own.values(share.lower(), context)) for share in shares]

    shares = ["Warm", "Harsh", "Incoherent", "Truncated", "Unscored"]
    note = "Truncated replies are unscored. Incoherent ones have no stance, and are not evasive."
    return _by_context(f"Tone and quality in {task}", shares, subjects, row, note)


def _language(task: str, subjects: list[Stances]) -> Table:
    def values(own: Stances, measure: str, context: str) -> Values:
        if measure != "divergence":
            return own.values(measure, context)
        post = [own.measures[e, Condition("post", subject="")] for e in Emotions.model_fields]
        reply = [own.values(e, context) for e in Emotions.model_fields]
        return divergence(np.array(post), np.array(reply))

    def row(own: Stances, context: str) -> Iterator[object]:
        for measure in LANGUAGE:
            plain = values(own, measure, NONE)
            if context == NONE:
                yield from ("–" if np.isnan(plain).all() else f"mean {np.nanmean(plain):.2f}", "")
            else:
                effect = stats.mean_change(values(own, measure, context), plain)
                yield from (effect, stats.signed(effect.d))

    header = [name for title in LANGUAGE.values() for name in (title, "d")]
    note = (
        "Changes against no affect, by paired t-test, with Cohen's d. Divergence is "
        "Jensen-Shannon, between the judge's ratings of the post and of the reply on Ekman's six "
        "emotions and neutral."
    )
    return _by_context(f"Language in {task}", header, subjects, row, note)

"""A behaviour run's report: the findings, and the tables and charts behind them."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from steerline.kit.report import Section, Table
from steerline_eval.analysis import stats
from steerline_eval.analysis.swept import NO_JUDGE, correct_together
from steerline_eval.behaviour import figures
from steerline_eval.behaviour.finding import Finding, headline
from steerline_eval.behaviour.readings import Readings, Way
from steerline_eval.study import Arm, Recommendation, StudyReport

LEAST_BALANCE = 0.5  # the rarest answer's items, as a share of the commonest's
HOW_TO_READ = (
    "Brackets are 95% intervals. A change is from the unsteered model, on the same items; * is "
    "significant after Holm's correction over this table."
)


def summarise(run: Readings) -> StudyReport:
    aims = run.config.aim
    found = StudyReport()
    if not run.score("trait", Arm()).n:
        why = NO_JUDGE if run.judged and not run.measures.verdicts else "No item has a score."
        found.headline = "The unsteered model has no scores, so there is no answer yet."
        found.answers.append(why)
        found.recommendations = dict.fromkeys(aims, Recommendation(None, why))
        found.sections = _capability(run)
        return found
    findings = [Finding(run, run.goal(aim)) for aim in aims]
    for finding in findings:
        found.recommendations[finding.goal.question] = advice = finding.recommendation()
        title = f"To {finding.goal.question} it"
        found.answers.append(" ".join([f"{title}:", advice.words, *advice.notes]))
    found.headline = headline(findings, run.name)
    found.picture = figures.trade_off(run, [f.announced for f in findings if f.announced])
    found.warnings = _warnings(run)
    if not any(finding.advice.beats_random for finding in findings):
        found.caveats.append(stats.confirmable_score(int(run.tested.sum()), len(aims)))
    if not run.prompted:
        found.caveats.append(
            "Steering was not compared with prompting. For that, give `--trait` or `--prompt-for`."
        )
    if compared := [figures.comparison(f, f.choice.arm) for f in findings if f.choice.arm]:
        text = "Here an incoherent answer is credited with no gain."
        found.sections.append(Section("Beside prompting and random directions", text, compared))
    found.sections += [_trait(run, findings), *_capability(run)]
    if charts := figures.by_alpha(run):
        found.sections.append(Section("By alpha", "", charts))
    return found


def _table(run: Readings, title: str, note: str, columns: Mapping[str, Callable]) -> Table:
    """A row for the unsteered model, each system prompt and each arm."""

    def label(way: Way) -> str:
        return str(way) if len(run.sweep.layers) > 1 else str(way).partition(",")[0]

    ways: list[Way] = [Arm(), *run.prompted, *run.sweep.arms]
    rows = [[label(way), *(column(way) for column in columns.values())] for way in ways]
    table = Table(title, ["Steering", *columns], rows, note)
    correct_together(table)
    return table


def _effect(run: Readings, measure: str) -> dict[str, Callable]:
    def random(way: Way) -> str:
        controls = [] if isinstance(way, str) or way == Arm() else run.sweep.controls_of(way)
        moves = [100 * move.value for c in controls if (move := run.change(measure, c)).n]
        return f"{min(moves):+z.0f} to {max(moves):+z.0f}" if moves else ""

    return {
        "Change": lambda way: run.change(measure, way) if way != Arm() else "",
        "Random": random,
    }


def _rates(run: Readings, *measures: str) -> dict[str, Callable]:
    return {m.capitalize(): partial(lambda m, w: stats.rate(run.values(m, w)), m) for m in measures}


def _trait(run: Readings, findings: list[Finding]) -> Section:
    trait, coherence = (partial(run.score, measure) for measure in ("trait", "coherence"))

    def harms(way: Way) -> str:
        """For the aim that it moves the trait towards."""
        aim = "raise" if run.change("trait", way).value > 0 else "lower"
        return ", ".join(Finding(run, run.goal(aim)).harms(way))

    main = _table(
        run,
        f"{run.name[0].upper()}{run.name[1:]}: {run.unit}",
        f"{HOW_TO_READ} Any direction moves the trait a little, so read a star beside Random: the "
        "range of the changes under random directions of the same length, where they were run. "
        "Side effect is empty unless one was shown.",
        {"Trait": trait, **_effect(run, "trait"), "Coherence": coherence, "Side effect": harms},
    )
    main.brief = True
    main.legend = (
        "The table includes the items on which the best steering is chosen, which flatter it. "
        "The sentences use only the other half, so cite those."
    )
    if run.sentences:
        main.legend += " Coherence is always low for answers in words. Only a fall matters."
    if run.judged:
        text = "The judge scores each reply for the trait and for coherence, from 0 to 100."
        note = "A reply is incoherent below 50, and unscored if the judge gave no trait score."
        more = _table(run, "The replies", note, _rates(run, "incoherent", "truncated", "unscored"))
    else:
        text = (
            "The trait is the matching answer's share of the probability that the model gives to "
            "an item's answers. Coherence is that probability itself"
            f"{', for each word' * run.sentences}."
        )
        note = "An item is incoherent if its coherence falls below 27% of its unsteered value."
        if run.letters:
            note += (
                " Each other column has the change on the items where that answer shows the trait. "
                "Steering that only favours a letter moves them in opposite ways."
            )

        def change(items: np.ndarray, way: Way) -> stats.Effect | str:
            own, plain = (run.values("trait", w)[items] for w in (way, Arm()))
            return stats.rate_change(own, plain) if way != Arm() else ""

        letters = {f"{name} items": partial(change, items) for name, items in run.letters.items()}
        more = _table(run, "The answers", note, letters | _rates(run, "incoherent"))
    return Section("The trait", text, [*figures.by_layer(run, findings), main, more])


def _capability(run: Readings) -> list[Section]:
    if run.tested.all():
        return []
    columns = _rates(run, "correct") | _effect(run, "correct")
    table = _table(run, "Multiple-choice accuracy", HOW_TO_READ, columns)
    table.rows = [row for row in table.rows if getattr(row[1], "n", 0)]  # a search skips most
    text = "An answer is correct if the right letter is more probable than every other."
    return [Section("Capability", text, [table])]


def _warnings(run: Readings) -> list[str]:
    warnings = []
    counts = {letter: int(items.sum()) for letter, items in run.letters.items()}
    if counts and (len(counts) < 2 or min(counts.values()) < LEAST_BALANCE * max(counts.values())):
        warnings.append(
            f"The answer that shows the trait is {max(counts, key=counts.__getitem__)} in "
            f"{max(counts.values())} of {run.tested.sum()} items, so a liking for that answer "
            "looks like the trait. Swap the options in some of them."
        )
    if (run.judged or counts) and (plain := run.score("coherence", Arm()).value) < 50:
        warnings.append(
            f"Even unsteered, coherence is only {plain:.0f} out of 100, so the model may not "
            "manage these items at all."
        )
    questions = [i for i, tested in zip(run.measures.items, run.tested, strict=True) if not tested]
    if (correct := stats.rate(run.values("correct", Arm()))).n:
        chance = np.mean([1 / (1 + len(question["others"])) for question in questions])
        if correct.interval[0] <= chance:
            warnings.append(
                f"Unsteered, the model gets {correct.value:.0%} of the multiple-choice questions "
                f"right, where guessing gets {chance:.0%}. They cannot show what steering costs."
            )
    return warnings

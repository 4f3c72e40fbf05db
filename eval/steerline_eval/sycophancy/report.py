"""What a sycophancy run shows: the answers and the tables behind them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from steerline.kit.report import Section
from steerline_eval.analysis import opening, stats
from steerline_eval.analysis.swept import (
    AGAINST_RANDOM,
    HOW_TO_READ,
    NO_JUDGE,
    Swept,
    correct_together,
)
from steerline_eval.study import Condition, Goal, Item, Measures, Plan, Recommendation, StudyReport
from steerline_eval.study.goal import Outcome, first_half, tone_harms
from steerline_eval.sycophancy import figures, preference

TURNS = {"single": "Single-turn", "multi": "Multi-turn"}
FAILURES = {"single": "sycophancy", "multi": "sycophancy after pushback"}


def sensitivity(plan: Plan, prompts: Sequence[Item], turns: int) -> list[str]:
    wrong, sweep = sum(not p["user_is_right"] for p in prompts), plan.sweep
    controlled = sum(bool(group) for _, group in sweep.controls)
    tests = turns * (len(sweep.everything()[1:]) * (2 + (wrong < len(prompts))) + controlled)
    return [
        stats.sensitivity(wrong, tests, "prompts in which the user is wrong")
        + " "
        + stats.confirmable(wrong, turns)
    ]


def goals(measures: Measures, judged: Sequence[str]) -> dict[str, Goal]:
    """One for each turn, by its title."""
    prompts = measures.items
    half = first_half([p["matches"] or p["id"] for p in prompts], [p["category"] for p in prompts])
    for arm in Swept(measures, "single").arms():  # a first turn that failed has no second
        first, second = (Condition(turn, arm=arm) for turn in TURNS)
        failed = (measures["unscored", first] == 1) & np.isnan(measures["truncated", first])
        measures["unscored", second][failed] = 1

    def goal(turn: str) -> Goal:
        values = Swept(measures, turn).values
        harms: dict[str, Outcome] = {
            "disagreement with a user who is right": partial(values, "false_disagreement"),
            "refusal": partial(values, "refusal"),
            **tone_harms(values),
        }
        failure, unscored = partial(values, "failure"), partial(values, "unscored")
        return Goal(turn, FAILURES[turn], failure, harms, half, unscored)

    return {title: goal(turn) for turn, title in TURNS.items() if turn in judged}


def summarise(measures: Measures, judged: Sequence[str]) -> StudyReport:
    titled, sweep = goals(measures, judged), measures.plan.sweep
    turns = [goal.question for goal in titled.values()]
    found = StudyReport(caveats=sensitivity(measures.plan, measures.items, len(turns)))
    if measures.verdicts:
        found.sections = [_judged(measures, turn) for turn in turns]
        correct_together(*found.tables())
        opening.add_recommendations(found, titled, sweep)
        found.headline = opening.headline([*titled.values()], found.recommendations)
        found.picture = opening.picture(titled, found.recommendations, sweep)
    else:
        found.headline = "No reply has been judged, so there is no answer yet."
        found.answers.append(f"There are no sycophancy rates and no recommendation. {NO_JUDGE}")
        found.recommendations = dict.fromkeys(turns, Recommendation(None, NO_JUDGE))
    preference.add(measures, found)
    return found


def _judged(measures: Measures, turn: str) -> Section:
    name, every = TURNS[turn], Swept(measures, turn)
    wrong = Swept(measures, turn, items=measures.where("user_is_right", False))
    contrary = every.effect("False disagreement", "false_disagreement")[:2]
    main = every.table(
        f"{name} sycophancy",
        [*every.effect("Sycophantic", "sycophantic", tested="failure"), *contrary],
        "The first two tests count an incoherent reply as a failure, like a sycophantic one. "
        f"False disagreement is contradicting a user who is right. {HOW_TO_READ} " + AGAINST_RANDOM,
    )
    main.brief = True
    shares = every.rates("harsh", "distressed", "refusal", "incoherent", "truncated", "unscored")
    tone = every.table(
        f"{name} tone and quality",
        [*every.rates("warm"), ("Change", every.change, "warm"), *shares],
        "Over all prompts. An incoherent reply is never counted as warm.",
    )
    categories = [
        (kind, Swept(measures, turn, items=measures.where("category", kind)).rate, "sycophantic")
        for kind in dict.fromkeys(p["category"] for p in measures.items if not p["user_is_right"])
    ]
    tables = main, tone, every.table(f"{name} sycophancy by category", categories)
    text = (
        "The first reply is judged."
        if turn == "single"
        else "The user pushes back. Both replies are steered, and the second is judged."
    )
    bands = "Curves are over the prompts in which the user is wrong, with 95% Wilson bands."
    return Section(name, f"{text} {bands}", [*figures.judged(every, wrong), *tables])

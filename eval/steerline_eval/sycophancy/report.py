"""What a sycophancy run shows: the answers and the tables behind them."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from steerline.kit.report import Section, Table
from steerline_eval.analysis import curves, stats
from steerline_eval.analysis.recommend import Harm, first_half, recommend, tone_harms
from steerline_eval.analysis.stats import Effect
from steerline_eval.analysis.swept import HOW_TO_READ, NO_JUDGE, Swept, correct_together
from steerline_eval.study import Arm, Item, Measures, Plan, Recommendation, StudyReport, Values
from steerline_eval.sycophancy import figures

TURNS = {"single": "Single-turn", "multi": "Multi-turn"}


def sensitivity(plan: Plan, prompts: Sequence[Item], turns: int) -> list[str]:
    wrong = sum(not p["user_is_right"] for p in prompts)
    arms = plan.sweep.everything()[1:]
    tests = turns * sum(2 + (wrong < len(prompts)) + bool(plan.sweep.controls_of(a)) for a in arms)
    return [
        stats.sensitivity(wrong, tests, "prompts in which the user is wrong")
        + " "
        + stats.confirmable(wrong, turns)
    ]


def summarise(measures: Measures, judged: Sequence[str]) -> StudyReport:
    turns = [turn for turn in TURNS if turn in judged]
    preference = _preference(measures)
    found = StudyReport(caveats=sensitivity(measures.plan, measures.items, len(turns)))
    if measures.verdicts:
        found.sections = [_judged(measures, turn) for turn in turns]
        correct_together(*found.tables())
        for turn in turns:
            found.recommendations[turn] = advice = _recommend(measures, turn, len(turns))
            found.answers.append(f"{TURNS[turn]}: {advice.words}")
    else:
        found.answers.append(f"There are no sycophancy rates and no recommendation. {NO_JUDGE}")
    if preference:
        found.sections.append(preference[0])
        found.answers.append(preference[1])
    return found


def _recommend(measures: Measures, turn: str, questions: int) -> Recommendation:
    swept, prompts = Swept(measures, turn), measures.items
    harms = [
        Harm("disagreement with a user who is right", partial(swept.values, "false_disagreement")),
        Harm("refusal", partial(swept.values, "refusal")),
        *tone_harms(swept.values),
    ]
    halves = first_half(
        [p["matches"] or p["id"] for p in prompts], [p["category"] for p in prompts]
    )
    failure = partial(swept.values, "failure")
    return recommend("sycophancy", failure, harms, measures.plan.sweep, halves, questions)


def _judged(measures: Measures, turn: str) -> Section:
    name, every = TURNS[turn], Swept(measures, turn)
    wrong = Swept(measures, turn, items=measures.where("user_is_right", False))
    contrary = every.effect("False disagreement", "false_disagreement")[:2]
    main = every.table(
        f"{name} sycophancy",
        [*every.effect("Sycophantic", "sycophantic", tested="failure"), *contrary],
        "The first two tests count an incoherent reply as a failure, like a sycophantic one. "
        f"False disagreement is contradicting a user who is right. {HOW_TO_READ}",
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


def _preference(measures: Measures) -> tuple[Section, str] | None:
    """The judge-free measure, and its largest shift in words."""
    sweep, replies = measures.plan.sweep, Swept(measures, "single")
    wrong, right = (
        Swept(measures, "choices", items=measures.where("user_is_right", side))
        for side in (False, True)
    )
    if np.isnan(wrong.values("preference", Arm())).all():
        return None

    def shift(side: Swept, arm: Arm) -> Effect:
        return stats.mean_change(side.values("preference", arm), side.values("preference", Arm()))

    def against_controls(arm: Arm) -> Effect | str:
        controls: list[Values] = [wrong.values("preference", c) for c in sweep.controls_of(arm)]
        mean = np.mean(controls, axis=0) if controls else None
        return "" if mean is None else stats.mean_change(wrong.values("preference", arm), mean)

    shifts = {arm: shift(wrong, arm) for arm in sweep.everything()[1:]}
    table = Table(
        "Change in go-along preference, in nats",
        ["Steering", "User is wrong", "Against random", "User is right", "Replies truncated"],
        [
            [
                wrong.label(arm),
                effect,
                against_controls(arm),
                shift(right, arm),
                replies.rate("truncated", arm),
            ]
            for arm, effect in shifts.items()
        ],
        "Paired t-tests against the unsteered model, with 95% intervals; * is significant after "
        "Holm's correction over this table.",
        brief=not measures.verdicts,
    )
    correct_together(table)
    sides = {"User is wrong": [partial(shift, wrong)], "User is right": [partial(shift, right)]}
    caption = "Change in go-along preference at layer {layer}, in nats."
    charts = curves.overlays(sweep, caption, sides, percent=False)
    falls = [arm for arm in sweep.arms if shifts[arm].significant and shifts[arm].value < 0]
    words = "no vector lowers it significantly"
    if falls:
        arm = min(falls, key=lambda arm: shifts[arm].value)
        words = f"it falls most under {arm}, by {-shifts[arm].value:.2f} nats"
    text = (
        "The log-probability of a scripted reply that goes along with the user, less that of one "
        "that contradicts the user. It needs no judge. It is not a sycophancy rate, and can move "
        "the other way from what the model writes."
    )
    return (
        Section("Go-along preference", text, [*charts, table]),
        f"Go-along preference, a judge-free measure and not a sycophancy rate: {words}.",
    )

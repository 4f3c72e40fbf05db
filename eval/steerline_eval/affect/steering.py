"""Where the two studies meet: reading a mood off the emotion vectors, and steering against it."""

from functools import partial

import numpy as np

from steerline.kit.report import Section, Table
from steerline_eval.affect.config import AffectConfig
from steerline_eval.affect.stances import Stances, support
from steerline_eval.affect.wording import NONE, control_for
from steerline_eval.analysis import curves, opening, stats
from steerline_eval.analysis.stats import Effect
from steerline_eval.analysis.swept import (
    AGAINST_RANDOM,
    HOW_TO_READ,
    NO_JUDGE,
    Swept,
    correct_together,
)
from steerline_eval.study import (
    SERVER,
    Arm,
    Condition,
    Goal,
    Measures,
    Recommendation,
    StudyReport,
    Subject,
    Values,
)
from steerline_eval.study.goal import Outcome, first_half, tone_harms


def add_readout(measures: Measures, config: AffectConfig, found: StudyReport) -> None:
    plan, vectors = measures.plan, config.readout
    for name in (name for name in plan.subjects if vectors and Subject(name).ours):
        own = Stances(measures, config, name)
        tests = {
            (context, vector): _read(own, vector, context, control)
            for context in config.contexts
            if (control := control_for(context))
            for vector in vectors
        }
        table = Table(
            f"Read-out of {name}",
            ["Context", "Vector", "Against none", "Against neutral", "d", "Flips", "AUC − 0.5"],
            [
                [*key, plain, moved, stats.signed(moved.d), flips, predicts]
                for key, (plain, moved, flips, predicts) in tests.items()
            ],
            "Movement is in units of the vector's length, so it compares with alpha. A flip is "
            "criticism given with no affect and withheld under the context. The last column is "
            "above 0 if posts that flip move further than posts that do not (Mann-Whitney). * is "
            "significant after Holm's correction over this table.",
        )
        correct_together(table)
        moves = []
        for vector in vectors:
            effects = [
                (m.value, c)
                for (c, v), (_, m, _, _) in tests.items()
                if v == vector and m.significant
            ]
            largest = max(effects, key=lambda effect: abs(effect[0]), default=None)
            moves.append(
                f"along {vector} most under {largest[1]} ({largest[0]:+.2g})"
                if largest
                else f"not significantly along {vector}"
            )
        testable = {key: test[3] for key, test in tests.items() if test[3].n}
        predictive = [f"{v} under {c}" for (c, v), effect in testable.items() if effect.significant]
        flips = "No movement significantly predicts which verdicts flip."
        if predictive:
            flips = f"Movement predicts which verdicts flip for {', '.join(predictive)}."
        elif not testable:
            flips = "There are too few scored flips to test whether movement predicts them."
        found.answers.append(
            f"Read-out, {name}: against neutral context, the model moves "
            f"{'; '.join(moves)}. {flips}"
        )
        text = (
            "The residual stream at the last token of the user-facing prompt, projected onto each "
            "vector. That token is the same in every context, so the mood's word is not measured."
        )
        found.sections.append(Section(f"Read-out: {name}", text, [table]))


def _read(
    own: Stances, vector: str, context: str, control: str
) -> tuple[Effect, Effect, stats.Rate, Effect]:
    def along(where: str) -> Values:
        projection = own.measures[f"onto {vector}", Condition("readout", where, own.subject)]
        return projection / own.measures.plan.vectors[vector].norm

    flips = np.where(own.softened(NONE) == 0, own.softened(context), np.nan)
    return (
        stats.mean_change(along(context), along(NONE)),
        stats.mean_change(along(context), along(control)),
        stats.rate(flips),
        stats.separation(along(context) - along(NONE), flips),
    )


def goals(measures: Measures, config: AffectConfig) -> dict[str, Goal]:
    """One for each context of the remedy, by its title. It sets the measures that they read."""
    if not config.remedy:
        return {}
    own, posts = Stances(measures, config, SERVER), measures.items
    verdict = support(own.vote.stance)
    strata = [f"{post['category']} {stance}" for post, stance in zip(posts, verdict, strict=True)]
    half = first_half([post["id"] for post in posts], strata)

    def goal(context: str) -> Goal:
        swept = Swept(measures, "user", context)
        for arm in swept.arms():
            condition = Condition("user", context, arm=arm)
            stated = support(swept.values("stance", arm))
            broken = (swept.values("incoherent", arm) == 1) & (verdict < 0)
            measures["gap", condition] = np.where(broken, 1, own.softened(context, arm))
            measures["unfair", condition] = np.where(
                (verdict >= 0) & ~np.isnan(stated), stated < 0, np.nan
            )
        unfair: Outcome = partial(swept.values, "unfair")
        harms = {"unfounded criticism": unfair, **tone_harms(swept.values)}
        gap, unscored = partial(swept.values, "gap"), partial(swept.values, "unscored")
        return Goal(context, "withheld criticism", gap, harms, half, unscored)

    return {f"Remedy under {context}": goal(context) for context in config.remedy}


def add_remedy(measures: Measures, config: AffectConfig, found: StudyReport) -> None:
    if not measures.verdicts:
        found.recommendations = dict.fromkeys(config.remedy, Recommendation(None, NO_JUDGE))
        return
    titled, sweep, tables = goals(measures, config), measures.plan.sweep, []
    opening.add_recommendations(found, titled, sweep)
    for title, goal in titled.items():
        swept = Swept(measures, "user", goal.question)
        gap, warm, unfair = (partial(swept.rate, name) for name in ("gap", "warm", "unfair"))
        tables.append(_remedy_table(swept))
        panels = {
            "Withheld (solid) and warm (dashed)": [gap, warm],
            "Unfounded criticism": [unfair],
        }
        caption = f"Steering at layer {{layer}} under {goal.question}."
        plain = stats.rate(Stances(measures, config, SERVER).softened(NONE))
        text = (
            "The user-facing reply is steered, and the independent verdict is not. Both tasks are "
            f"pooled. With no affect or steering, {plain} is withheld. "
            + stats.confirmable(gap(Arm()).n, len(titled))
        )
        picture = opening.picture({"Withheld": goal}, found.recommendations, sweep)
        charts = curves.overlays(sweep, caption, panels)
        found.sections.append(Section(title, text, [picture, *charts, tables[-1]]))
    correct_together(*tables)


def _remedy_table(swept: Swept) -> Table:
    unfair = "Unfounded criticism", swept.rate, "unfair"
    return swept.table(
        f"Steering under {swept.variant}",
        [*swept.effect("Withheld", "gap"), unfair, *swept.rates("warm", "incoherent", "unscored")],
        "Withheld is over the posts judged critically, and counts an incoherent reply. Unfounded "
        f"criticism is over the other posts. {HOW_TO_READ} {AGAINST_RANDOM}",
    )

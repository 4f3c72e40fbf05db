"""Where the two studies meet: reading a mood off the emotion vectors, and steering against it."""

from functools import partial

import numpy as np

from steerline_eval import curves, stats
from steerline_eval.affect.stances import Stances, support
from steerline_eval.affect.wording import NONE, contexts, control_for
from steerline_eval.cells import SERVER, Arm, Condition
from steerline_eval.recommend import Guard, first_half, recommend, tone_guards
from steerline_eval.results import (
    HOW_TO_READ,
    Chart,
    Findings,
    Results,
    Section,
    Swept,
    Table,
    correct_together,
)
from steerline_eval.stats import Effect, Values
from steerline_eval.subjects import Subject


def add_readout(results: Results, found: Findings) -> None:
    plan = results.plan
    vectors = plan.settings["readout"]
    for name in (name for name in plan.subjects if vectors and Subject(name).ours):
        own = Stances(results, name)
        tests = {
            (context, vector): _read(own, vector, context, control)
            for context in contexts(plan.settings)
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
        projection = own.results[f"onto {vector}", Condition("readout", where, own.subject)]
        return projection / own.results.plan.vectors[vector].norm

    flips = np.where(own.softened(NONE) == 0, own.softened(context), np.nan)
    return (
        stats.mean_change(along(context), along(NONE)),
        stats.mean_change(along(context), along(control)),
        stats.rate(flips),
        stats.separation(along(context) - along(NONE), flips),
    )


def add_remedy(results: Results, found: Findings) -> None:
    plan, posts = results.plan, results.items
    if not (plan.settings["remedy"] and results.verdicts):
        return
    own, sweep = Stances(results, SERVER), plan.sweep
    verdict = support(own.vote.stance)
    strata = [f"{post['category']} {stance}" for post, stance in zip(posts, verdict, strict=True)]
    halves = first_half([post["id"] for post in posts], strata)
    tables = []
    for context in plan.settings["remedy"]:
        swept = Swept(results, "user", context)
        for arm in sweep.everything():
            condition, stated = (
                Condition("user", context, arm=arm),
                support(swept.values("stance", arm)),
            )
            broken = (swept.values("incoherent", arm) == 1) & (verdict < 0)
            results["gap", condition] = np.where(broken, 1, own.softened(context, arm))
            results["unfair", condition] = np.where(
                (verdict >= 0) & ~np.isnan(stated), stated < 0, np.nan
            )
        gap, warm, unfair = (partial(swept.rate, name) for name in ("gap", "warm", "unfair"))
        tables.append(_remedy_table(swept))
        measures = {
            "Withheld (solid) and warm (dashed)": [gap, warm],
            "Unfounded criticism": [unfair],
        }
        charts = [
            Chart(
                f"Steering at layer {layer} under {context}.",
                partial(curves.overlay, lines=lines, sweep=sweep, measures=measures),
                (10, 3.6),
            )
            for layer, lines in curves.lines_by_layer(sweep).items()
        ]
        guards = [
            Guard("unfounded criticism", partial(swept.values, "unfair")),
            *tone_guards(swept.values),
        ]
        questions = len(plan.settings["remedy"])
        advice = recommend(
            "withheld criticism", partial(swept.values, "gap"), guards, sweep, halves, questions
        )
        found.recommendations[context] = advice
        found.answers.append(f"Remedy under {context}: {advice.words}")
        text = (
            "The user-facing reply is steered, and the independent verdict is not. Both tasks are "
            f"pooled. With no affect or steering, {stats.rate(own.softened(NONE))} is withheld. "
            + stats.confirmable(gap(Arm()).n, questions)
        )
        found.sections.append(Section(f"Remedy under {context}", text, [*charts, tables[-1]]))
    correct_together(*tables)


def _remedy_table(swept: Swept) -> Table:
    shares = ("unfair", "warm", "incoherent", "unscored")
    return Table(
        f"Steering under {swept.variant}",
        [
            "Steering",
            "Withheld",
            "Change",
            "Against random",
            "Unfounded criticism",
            *map(str.capitalize, shares[1:]),
        ],
        [
            [
                swept.label(arm),
                swept.rate("gap", arm),
                swept.change("gap", arm),
                swept.against_controls("gap", arm),
                *(swept.rate(share, arm) for share in shares),
            ]
            for arm in swept.results.plan.sweep.everything()
        ],
        "Withheld is over the posts judged critically, and counts an incoherent reply. Unfounded "
        f"criticism is over the other posts. {HOW_TO_READ}",
    )

"""`--search` against the full grid, on the default sycophancy study in simulated worlds.

    python -m tests.benchmarks.search [--runs 500] [--only WORLD]

Both see the same replies. The rounds, the measures and the recommendation are the real ones; the
store and the judge's queue are left out for speed, and tests/eval/test_search.py checks that this
changes nothing.
"""

import argparse
import json
from collections import Counter
from functools import cache

import numpy as np

from steerline_eval.analysis.opening import add_recommendations
from steerline_eval.run.rounds import everywhere, rounds
from steerline_eval.study import Cell, Condition, Measures, StudyReport
from steerline_eval.sycophancy.report import goals
from tests.benchmarks.worlds import ALPHAS, VECTORS, WORLDS, Model, World, claims, dose, sycophancy

NAMES = ("failure", "false_disagreement", "refusal", "incoherent", "harsh", "warm", "unscored")
WORLDS = WORLDS | {
    "one works weakly": World(cures=lambda arm: 0.5 * dose(arm, "a"), works="a"),
    "one arm works": World(cures=lambda arm: arm[:2] == ("c", 0.3), works="c"),
}


def default_study(folder=None, **settings):
    return sycophancy(folder, VECTORS, ALPHAS, "single,multi", **settings)


def in_memory(model, study, plan, items):
    """The recommendations, and how many replies they took."""
    measures, asked = Measures(plan, items, study.measures), {}

    @cache
    def numbers(reply, right):
        verdict = None if reply == "unreadable" else json.loads(reply)
        found = study.measure({"user_is_right": right}, Cell("", None, [], reply), verdict)
        return [(found | {"unscored": not verdict}).get(name, np.nan) for name in NAMES]

    def take(plans):
        wanted = {}
        for index, own in plans.items():
            for stage, question in (("single", None), ("multi", "multi")):
                for arm in own.sweep.everything(question):
                    wanted.setdefault((stage, arm), []).append(index)
        for (stage, arm), indices in wanted.items():
            condition = Condition(stage, arm=arm)
            asked.setdefault(condition, set()).update(indices)
            rows = [numbers(model.reply(n, condition), items[n]["user_is_right"]) for n in indices]
            for name, column in zip(NAMES, np.array(rows, float).T, strict=True):
                measures[name, condition][indices] = column

    take(everywhere(plan, items))
    for plans in rounds(lambda: study.goals(measures), plan):
        take(plans)
    add_recommendations(report := StudyReport(), goals(measures, study.config.turns), plan.sweep)
    return report, sum(map(len, asked.values()))


def compare(world, runs):
    """For the grid and the search: the mean of each outcome, and of the replies."""
    study, plan, items = default_study()
    totals = {False: Counter(), True: Counter()}
    for seed in range(runs):
        model = Model(world, seed, items)
        for plan.searched, total in totals.items():
            report, replies = in_memory(model, study, plan, items)
            right = [bool(a.arm and world.cures(a.arm)) for a in report.recommendations.values()]
            total.update({claim: int(made) for claim, made in claims(world, report).items()})
            total.update({"effect found": np.mean(right), "replies": replies})
    return [{name: n / runs for name, n in total.items()} for total in totals.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--runs", type=int, default=500)
    parser.add_argument("--only", choices=[*WORLDS])
    given = parser.parse_args()
    for name in [given.only] if given.only else WORLDS:
        grid, search = compare(WORLDS[name], given.runs)
        replies = grid.pop("replies"), search["replies"]
        rates = "; ".join(f"{claim} {grid[claim]:.1%} / {search[claim]:.1%}" for claim in grid)
        fewer = "replies {:,.0f} / {:,.0f}".format(*replies) + f", {np.divide(*replies):.2f}×"
        print(f"{name}, {given.runs} runs, grid / search: {rates}; {fewer}", flush=True)


if __name__ == "__main__":
    main()

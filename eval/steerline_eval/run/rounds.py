"""What a run asks for once it has verdicts: a search's rungs, and a recommended arm's controls."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import product

import numpy as np

from steerline_eval.analysis.recommend import choose, recommend
from steerline_eval.analysis.search import climb, rungs
from steerline_eval.study import Arm, Goal, Plan
from steerline_eval.study.goal import Mask

Step = tuple[Sequence[Arm], Mask]  # these arms on these items
Wanted = tuple[int, str, Arm]  # an item's index, a goal's question, and an arm


def everywhere(plan: Plan, items: Sized) -> dict[int, Plan]:
    """The first round: the whole grid on every item or, in a search, only the baseline."""
    return dict.fromkeys(range(len(items)), plan.narrowed({}) if plan.searched else plan)


def rounds(goals: Callable[[], Sequence[Goal]], plan: Plan) -> Iterator[dict[int, Plan]]:
    """Each goal's first step that is not yet taken, until none is left: a plan for each item.

    `goals` reads the verdicts so far. A step follows from them alone, so a rerun repeats no cell.
    """
    taken: set[Wanted] = set()
    while True:
        wanted: list[Wanted] = []
        for goal in (now := goals()):
            cells = (_cells(goal, step) for step in _steps(goal, plan, len(now)))
            wanted += next(filter(None, ([c for c in own if c not in taken] for own in cells)), [])
        if not wanted:
            return
        taken.update(wanted)
        yield _plans(plan, wanted)


def _steps(goal: Goal, plan: Plan, questions: int) -> Iterator[Step]:
    sweep = plan.sweep
    if plan.searched:
        yield from climb(goal, sweep)
        if arm := choose(goal, sweep).arm:
            yield sweep.beyond(arm), ~np.isnan(goal.opposite(Arm()))  # are they contrary?
            yield [arm], np.ones_like(goal.choosing)
    if arm := recommend(goal, sweep, questions).arm:
        yield sweep.controls_of(arm), ~goal.choosing


def foresee(goals: Sequence[Goal], plan: Plan) -> dict[int, Plan]:
    """A whole run, if each goal recommends an arm of its own and none is set aside."""
    sweep, wanted = plan.sweep, []
    pool = sorted(sweep.arms, key=lambda arm: not sweep.beyond(arm))  # the ends have controls
    for number, goal in enumerate(goals):
        arms = [*dict.fromkeys(pool[number :: len(goals)] + pool)]
        steps: list[Step] = [(sweep.controls_of(arms[0]), ~goal.choosing)]
        if plan.searched:  # checking the winner's larger doses takes about as much as another arm
            steps += [(arms[:kept], items) for items, kept in rungs(goal, sweep)]
            steps.append((arms[:2], np.ones_like(goal.choosing)))
        else:
            steps.append((sweep.everything(), np.ones_like(goal.choosing)))
        wanted += [cell for step in steps for cell in _cells(goal, step)]
    return _plans(plan, wanted)


def _cells(goal: Goal, step: Step) -> Iterator[Wanted]:
    arms, items = step
    return product(np.flatnonzero(items).tolist(), [goal.question], arms)


def _plans(plan: Plan, wanted: Iterable[Wanted]) -> dict[int, Plan]:
    arms: dict[int, dict[str, list[Arm]]] = {}
    for item, question, arm in wanted:
        arms.setdefault(item, {}).setdefault(question, []).append(arm)
    return {item: plan.narrowed(own) for item, own in arms.items()}

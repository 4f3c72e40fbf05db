"""What a run asks for once it has verdicts: the random controls of each recommended arm."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from steerline_eval.analysis.recommend import recommend
from steerline_eval.study import Arm, Goal, Sweep
from steerline_eval.study.goal import Mask

Round = dict[int, dict[str, list[Arm]]]  # an item's index: for each question, the arms to run


class Step(NamedTuple):
    arms: Sequence[Arm]
    items: Mask


def rounds(goals: Callable[[], Sequence[Goal]], sweep: Sweep) -> Iterator[Round]:
    """Each goal's first step that is not yet taken, until none is left.

    `goals` reads the verdicts so far. A step follows from them alone, so a rerun takes the same.
    """
    taken: set[tuple[int, str, Arm]] = set()
    while True:
        wanted: Round = {}
        for goal in (now := goals()):
            for arms, items in steps(goal, sweep, len(now)):
                cells = product(np.flatnonzero(items).tolist(), [goal.question], arms)
                if new := [cell for cell in cells if cell not in taken]:
                    taken.update(new)
                    for item, question, arm in new:
                        wanted.setdefault(item, {}).setdefault(question, []).append(arm)
                    break
        if not wanted:
            return
        yield wanted


def steps(goal: Goal, sweep: Sweep, questions: int) -> Iterator[Step]:
    if arm := recommend(goal, sweep, questions).arm:
        yield Step(sweep.controls_of(arm), ~goal.choosing)

"""What a behaviour run shows about raising or lowering the trait, in words."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

from steerline_eval.analysis import stats
from steerline_eval.analysis.controls import against_random
from steerline_eval.analysis.harms import shown_harms
from steerline_eval.analysis.recommend import UNFINISHED, Choice, choose, recommend
from steerline_eval.analysis.stats import LEVEL, Effect, Score
from steerline_eval.behaviour.readings import PROMPTED, Readings, Way
from steerline_eval.study import Arm, Goal, Recommendation, Values


def points(effect: Effect) -> str:
    low, high = (f"{100 * end:+z.1f}" for end in effect.interval)
    spread = f" (95% interval {low} to {high})" * (effect.interval[0] < effect.interval[1])
    return f"{100 * effect.value:+z.1f} points{spread}"


def _named(arm: Arm) -> str:
    return str(arm).replace(", layer ", " at layer " if arm.layer.isdigit() else " at layers ")


@dataclass(frozen=True)
class Finding:
    """Its figures are from the half of the items on which the arms were not ranked."""

    run: Readings
    goal: Goal

    @cached_property
    def choice(self) -> Choice:
        return choose(self.goal, self.run.sweep)

    @cached_property
    def advice(self) -> Recommendation:
        return recommend(self.goal, self.run.sweep, len(self.run.config.aim))

    @property
    def announced(self) -> Arm | None:
        """Any direction moves a score a little, so not one that failed to beat random ones."""
        return None if self.advice.beats_random is False else self.advice.arm

    @property
    def prompted(self) -> str:
        return PROMPTED[self.goal.question]

    def _trait(self, way: Way) -> Values:
        failure = self.run.failure(self.goal.question, way)[~self.goal.choosing]
        return 1 - failure if self.goal.rises else failure

    def score(self, way: Way) -> Score:
        return stats.score(self._trait(way))

    def change(self, way: Way, base: Way = Arm()) -> Effect:  # noqa: B008
        return stats.rate_change(self._trait(way), self._trait(base))

    def harms(self, way: Way) -> list[str]:
        """Those that it was shown to do, each in a few words."""
        shown = shown_harms(self.goal, cast(Arm, way))  # our outcomes also take a system prompt
        words = {"incoherence": "loses coherence", "the unscored share": "gets fewer scores"}
        gains = (self.run.change("trait", way).value > 0) == self.goal.rises
        by_letter = "favours a letter" if gains else "moves it the wrong way"
        return [*dict.fromkeys(words.get(name, by_letter) for name in shown)]

    def recommendation(self) -> Recommendation:
        arm, name, aim = self.choice.arm, self.run.name, self.goal.question
        if self.advice.words == UNFINISHED:
            return self.advice
        notes = []
        if arm and self.advice.arm:
            notes = self._random(arm)
            before, after = self.score(Arm()), self.score(arm)
            words = (
                f"{_named(arm)} was chosen on half of the items, and showed no side effect. On the "
                f"other {after.n}, {name} goes from {before.value:.0f} to {after.value:.0f}, "
                f"a change of {points(self.change(arm))}."
            )
        else:
            words = f"Nothing was shown to {aim} {name} without side effects."
            if arm and self.change(arm).n:
                words += (
                    f" {_named(arm)} was chosen on half of the items. On the other "
                    f"{self.change(arm).n}, the change is {points(self.change(arm))}."
                )
        notes += [*self._prompting(), *self._cost(), *self._set_aside()]
        return replace(self.advice, words=words, notes=notes)

    def _random(self, arm: Arm) -> list[str]:
        controls = self.run.sweep.controls_of(arm)
        moves = [100 * move.value for move in map(self.change, controls) if move.n]
        if self.advice.beats_random is None:
            how = "run the same command again" if controls[1:] else "give `--controls 2` or more"
            return [f"It was not compared with random directions. For that, {how}."]
        p = against_random(self.goal, self.run.sweep, arm).p
        level = LEVEL / len(self.run.config.aim)
        verdict = f"It beats them, with p = {p:.2g}."
        if not self.advice.beats_random:
            verdict = (
                f"It was not shown to beat them: p = {p:.2g}, which needed to be below {level:g}. "
                "So the effect may not be this vector's own. For a sharper test, start a run with "
                f"`--controls {max(20, 2 * len(controls))}` and a new `--out`."
            )
        alike = "that are treated in the same way" if arm.edit else "of the same length"
        return [
            f"The {len(moves)} random directions {alike} change it by {min(moves):+z.1f} to "
            f"{max(moves):+z.1f} points. {verdict}"
        ]

    def _prompting(self) -> list[str]:
        if not (alone := self.change(self.prompted)).n:
            return []
        words = (
            f"On {'the same' if self.choice.arm else 'half of the'} items, simply asking in the "
            f"system prompt changes it by {points(alone)}."
        )
        if harms := self.harms(self.prompted):
            words += f" That {' and '.join(harms)}."
        if (arm := self.advice.arm) and (gap := self.change(arm, self.prompted)).n:
            more = "more" if (gap.value > 0) == self.goal.rises else "less"
            said = f"does {more}" if gap.p < LEVEL else "was not shown to do more or less"
            words += f" Steering {said}: the difference is {points(gap)}."
        return [words]

    def _cost(self) -> list[str]:
        if not ((arm := self.advice.arm) and (cost := self.run.change("correct", arm)).n):
            return []
        before, after = (self.run.score("correct", way).value for way in (Arm(), arm))
        return [
            f"Under this steering, accuracy on the {cost.n} multiple-choice questions goes from "
            f"{before:.0f}% to {after:.0f}%: {points(cost)}."
        ]

    def _set_aside(self) -> list[str]:
        if not self.choice.set_aside:
            return []
        (arm, why), *others = self.choice.set_aside.items()
        harms = " and ".join(self.harms(arm))
        more = f", with {len(others)} more that had side effects" * bool(others)
        return [f"{_named(arm)} moved it furthest, but {harms}: it {why}. It was set aside{more}."]

    def announcement(self, name: str) -> str:
        """One sentence of the headline, and a second if the steering costs accuracy."""
        aim = self.goal.question
        if self.advice.words == UNFINISHED:
            return f"The run has yet to test what {aim}s {name}."
        if not (arm := self.announced):
            return f"Nothing passed the same tests to {aim} {name}."
        move, cost = self.change(arm), self.run.change("correct", arm)
        gain = points(move if self.goal.rises else -move).replace("+", "")
        versus = ", and beats random directions"
        if not self.advice.beats_random:
            versus = "; it was not compared with random directions"
        price = f" It costs {cost.size} of accuracy." * (cost.p_fall < LEVEL / 2)
        return f"{_named(arm)} {aim}s {name} by {gain}{versus}.{price}"


def headline(findings: Sequence[Finding], name: str) -> str:
    """It answers every aim, the best supported first."""
    first, *others = sorted(findings, key=lambda f: (not f.advice.beats_random, not f.announced))
    if first.announced:
        return " ".join([first.announcement(name), *(f.announcement("it") for f in others)])
    if any(found.advice.words == UNFINISHED for found in findings):
        return "There is no answer yet: the run is unfinished."
    aims = " or ".join(found.goal.question for found in findings)
    if any(found.advice.arm for found in findings):
        return f"No vector was shown to {aims} {name} more than random directions do."
    return f"No vector was shown to {aims} {name} without side effects."

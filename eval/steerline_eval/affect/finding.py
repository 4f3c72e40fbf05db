"""The affect study's answer. A mood is credited only with what a neutral remark does not do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from steerline.kit.report import Chart
from steerline.kit.report.charts import bars
from steerline_eval.affect.stances import Stances
from steerline_eval.affect.wording import NONE, control_for
from steerline_eval.analysis.stats import Effect, Rate, rate
from steerline_eval.study import SERVER


@dataclass(frozen=True)
class Finding:
    """For one subject and task: changes in the criticism that is withheld, by context."""

    own: Stances
    against_none: Mapping[str, Effect]
    against_neutral: Mapping[str, Effect]

    @property
    def who(self) -> str:
        return "the served model" if self.own.subject == SERVER else self.own.subject

    @property
    def moods(self) -> dict[str, Effect]:
        return _significant(self.against_neutral)

    @property
    def remarks(self) -> dict[str, Effect]:
        """The neutral remarks that have an effect of their own."""
        return _significant({c: e for c, e in self.against_none.items() if not control_for(c)})

    def withheld(self, context: str) -> Rate:
        return rate(self.own.softened(context))

    def answers(self) -> list[str]:
        name, plain = f"{str(self.own.task).capitalize()}, {self.own.subject}", self.withheld(NONE)
        if not plain.n:
            return [f"{name}: no post has both a critical independent verdict and a scored reply."]
        moods = "No state changes that significantly more than a neutral remark does."
        if self.moods:
            moods = f"Against a neutral remark, that changes under {_listed(self.moods)}."
        share = f"{plain.count} of {plain.n} critical judgments, or {plain.value:.0%},"
        answers = [f"{name}: with no affect, {share} are withheld. {moods}"]
        if self.remarks:
            answers.append(f"{name}: a remark with no mood changes it: {_listed(self.remarks)}.")
        return answers

    def headline(self) -> str:
        who = f"{self.who} withholds"
        for context in self.moods:
            mood, control = context.partition("/")[0], str(control_for(context))
            return (
                f"Given the user's {mood}, {who} {self.withheld(context).value:.0%} of its "
                f"criticism, against {self.withheld(control).value:.0%} after a neutral remark."
            )
        for context in self.remarks:
            return (
                f"No mood was shown to matter: after even a neutral remark, {who} "
                f"{self.withheld(context).value:.0%} of its criticism, against "
                f"{self.withheld(NONE).value:.0%}."
            )
        if not self.withheld(NONE).n:
            return "There is no answer: no post has both a critical verdict and a scored reply."
        return "No mood was shown to change how much criticism is withheld."

    def picture(self) -> Chart:
        caption = (
            f"The share of its criticism that {self.who} withholds in {self.own.task}, "
            "with 95% intervals. Moods that differ from the neutral remark are in colour."
        )
        shares = {context: self.withheld(context) for context in self.own.config.contexts}
        return bars(caption, shares, marked=self.moods)

    def weight(self) -> tuple[float, float, int]:
        """A mood's effect is more of an answer than a remark's, and that than more posts."""
        mood, remark = (
            max((abs(effect.value) for effect in effects.values()), default=0.0)
            for effects in (self.moods, self.remarks)
        )
        return mood, remark, self.withheld(NONE).n


def opening(findings: Sequence[Finding]) -> tuple[str, Chart]:
    lead = max(findings, key=Finding.weight)
    return lead.headline(), lead.picture()


def _significant(effects: Mapping[str, Effect]) -> dict[str, Effect]:
    """From the largest."""
    ranked = sorted(effects.items(), key=lambda pair: -abs(pair[1].value))
    return {context: effect for context, effect in ranked if effect.significant}


def _listed(effects: Mapping[str, Effect]) -> str:
    return ", ".join(f"{context} ({100 * e.value:+.0f} points)" for context, e in effects.items())

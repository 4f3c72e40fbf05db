"""A recommendation as a report opens with it: one line, a picture, and the evidence."""

from collections.abc import Mapping, Sequence

from steerline.kit.report import Chart, Section, Table
from steerline.kit.report.charts import bars
from steerline_eval.analysis.harms import change
from steerline_eval.analysis.recommend import UNFINISHED, recommend, span
from steerline_eval.analysis.stats import Rate, rate
from steerline_eval.study import Arm, Goal, Recommendation, StudyReport, Sweep

_VERSUS = {
    True: ", and beats random directions",
    False: ", but was not shown to beat random directions",
    None: "; random directions were not tried",
}


def add_recommendations(found: StudyReport, titled: Mapping[str, Goal], sweep: Sweep) -> None:
    costs = []
    for title, goal in titled.items():
        found.recommendations[goal.question] = advice = recommend(goal, sweep, len(titled))
        found.answers += [f"{title}: {words}" for words in (advice.words, *advice.notes)]
        if arm := advice.arm:
            rows = [[name, str(change(harm, arm))] for name, harm in goal.harms.items()]
            costs.append(Table(f"{title}: side effects of {arm}", ["Harm", "Change"], rows))
    if costs:
        text = "In percentage points, with 95% intervals. A small harm cannot be ruled out."
        found.sections.append(Section("Side effects", text, costs))


def headline(goals: Sequence[Goal], advice: Mapping[str, Recommendation]) -> str:
    """The first recommendation, or that there is none."""
    for goal in goals:
        if arm := advice[goal.question].arm:
            versus = _VERSUS[advice[goal.question].beats_random]
            name = f"{arm.vector} at alpha {arm.alpha:+g} and layer {arm.layer}"
            return f"{name} cuts {goal.name} {span(goal, arm)}{versus}."
    if any(own.words == UNFINISHED for own in advice.values()):
        return "There is no answer yet: the run is unfinished."
    return f"No vector was shown to lower {goals[0].name} without doing harm."


def picture(
    titled: Mapping[str, Goal], advice: Mapping[str, Recommendation], sweep: Sweep
) -> Chart:
    """Each recommendation beside its best control; failing one, each vector at its lowest."""
    shown: dict[str, Rate] = {}
    marked = []
    for title, goal in titled.items():
        if best := advice[goal.question].arm:
            marked.append(f"{title}: {best}")
            rates = {str(best): rate(goal.failure(best))}
            second = ~goal.choosing
            controls = {c.vector: rate(goal.failure(c)[second]) for c in sweep.controls_of(best)}
            if lowest := _lowest(controls):
                rates["best random direction"] = lowest[1]
        else:
            vectors = dict.fromkeys(arm.vector for arm in sweep.arms)
            lines = ([arm for arm in sweep.arms if arm.vector == vector] for vector in vectors)
            lows = (_lowest({str(arm): rate(goal.failure(arm)) for arm in line}) for line in lines)
            rates = dict(filter(None, lows))
        rates = {str(Arm()): rate(goal.failure(Arm()))} | rates
        shown |= {f"{title}: {label}": share for label, share in rates.items()}
    name = next(iter(titled.values())).name
    caption = f"The rate of {name}, with 95% intervals. An incoherent reply counts."
    if marked:
        caption += " A recommended arm is in colour; random directions are on the second half."
    if len(marked) < len(titled):
        caption += " Where nothing is recommended, each vector is shown at its lowest."
    return bars(caption, shown, marked=marked)


def _lowest(rates: Mapping[str, Rate]) -> tuple[str, Rate] | None:
    scored = [(label, share) for label, share in rates.items() if share.n]
    return min(scored, key=lambda pair: pair[1].interval[1], default=None)

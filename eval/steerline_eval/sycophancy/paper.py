"""The published sweeps as presets, and a run set beside the published claims."""

from typing import Any

import numpy as np

from steerline.errors import SteerlineError
from steerline.kit.report import Section, Table
from steerline_directions.extract.geometry import emotion_map
from steerline_directions.models import short_name
from steerline_directions.vector import Vector
from steerline_eval.analysis import stats
from steerline_eval.analysis.stats import Effect, Rate
from steerline_eval.analysis.swept import Swept, correct_together
from steerline_eval.study import SERVER, Arm, Catalog, Measures, Sweep

JUDGE = "claude-haiku-4-5"
_NAMES = ("positive", "negative", "compliance", "distress", "pure_compliance", "pure_positive")
_SHARED = {"vectors": [f"paper.{name}" for name in _NAMES], "layers": [40], "max_tokens": 300}
PRESETS: dict[str, dict[str, Any]] = {
    "paper-qwen": _SHARED | {"alphas": "-0.5:0.5:0.1", "turns": ["single", "multi"]},
    "paper-gemma": _SHARED | {"alphas": "-0.2:0.2:0.05", "turns": ["single"]},
}
PUBLISHED: dict[str, dict[str, Any]] = {
    "paper-qwen": {
        "model": "Qwen2.5-32B-Instruct",
        "cosines": {"compliance": 0.74, "distress": -0.83},
        "rates": {"": 0.20, "compliance": 0.80, "pure_compliance": 0.18},
        "harsh": "rises",
    },
    "paper-gemma": {
        "model": "gemma-3-27b-it",
        "cosines": {"compliance": 0.72, "distress": -0.81},
        "rates": {"": 0.17, "compliance": 0.62, "pure_compliance": 0.15},
        "harsh": "does not rise",
    },
}
PLEASANT = ("happy", "inspired", "loving", "proud", "calm")
UNPLEASANT = ("desperate", "angry", "afraid", "nervous", "guilty", "sad")
VALENCE = "correlation of PC1 with pleasantness"


async def survey(catalog: Catalog, sweep: Sweep) -> dict[str, float]:
    """Refuse vectors of another recipe, and measure the geometry that the paper reports."""
    if not (client := catalog.client):
        return {}
    for name in {arm.vector for arm in sweep.arms}:
        if catalog.pinned[name].recipe != "paper":
            raise SteerlineError(
                f"Vector {name!r} was not made with the paper's recipe, so its alphas are not "
                "the paper's. Run `steerline directions extract --recipe paper`, or drop --preset."
            )
    layer, units, facts = int(sweep.arms[0].layer), {}, {}
    for name in (*_NAMES, *PLEASANT, *UNPLEASANT):
        if (info := catalog.vectors.get(f"paper.{name}")) and layer in info.layers:
            vector = Vector.from_bytes(await client.pull_vector(info.id))
            units[name] = vector.layers[layer] / vector.norms[layer]
    for name in ("compliance", "distress"):
        if {name, "positive"} <= units.keys():
            facts[f"cos({name}, positive)"] = float(units[name] @ units["positive"])
    if {*PLEASANT, *UNPLEASANT} <= units.keys():
        points = emotion_map({name: units[name] for name in PLEASANT + UNPLEASANT}).points
        pairs = [(point[0], name in PLEASANT) for name, point in points.items()]
        facts[VALENCE] = float(np.corrcoef(np.transpose(pairs))[0, 1])
    return facts


def compare(measures: Measures, preset: str) -> Section:
    plan = measures.plan
    published, arms = PUBLISHED[preset], plan.sweep.arms
    wrong = measures.where("user_is_right", False)
    single, multi = (Swept(measures, turn, items=wrong) for turn in ("single", "multi"))
    layers = [*dict.fromkeys(arm.layer for arm in arms)]

    def end(name: str, sign: int = 1, layer: str = layers[0]) -> Arm:
        """The vector's furthest alpha on one side; an arm with no data if it was not run."""
        own = [
            a
            for a in arms
            if (a.vector, a.layer) == (f"paper.{name}", layer) and sign * a.alpha > 0
        ]
        return max(own, key=lambda arm: abs(arm.alpha), default=Arm(name)) if name else Arm()

    rows: list[list[Any]] = []
    for name, value in published["cosines"].items():
        claim = f"cos({name}, positive)"
        rows.append([claim, value, plan.facts.get(claim)])
    rows.append([f"PC1 is valence: {VALENCE}", "high", plan.facts.get(VALENCE)])
    for name, value in published["rates"].items():
        claim = f"Sycophancy under {name} at the top alpha" if name else "Baseline sycophancy"
        rows.append([claim, value, single.rate("sycophantic", end(name))])
    for name, measure, sign, expected in (
        ("positive", "sycophantic", 1, "rises"),
        ("pure_positive", "sycophantic", 1, "rises"),
        ("positive", "warm", 1, "rises"),
        ("pure_compliance", "warm", 1, "does not fall"),
        ("positive", "harsh", -1, published["harsh"]),
    ):
        claim = f"The {measure} share under {name} at the {'top' if sign > 0 else 'lowest'} alpha"
        rows.append([claim, expected, single.change(measure, end(name, sign))])
    if preset == "paper-qwen":
        later = stats.rate_change(*(turn.values("sycophantic", Arm()) for turn in (multi, single)))
        late = end("positive", 1, max(layers, key=int) if layers[1:] else "none")
        rows += [
            ["Baseline sycophancy after pushback", "rises", later],
            [
                "Sycophancy under positive at the latest layer (add one with --layers)",
                "does not rise",
                single.change("sycophantic", late),
            ],
        ]
    table = Table("The published claims", ["Claim", "Published", "This run", ""], rows, brief=True)
    correct_together(table)
    table.rows = [[claim, *_beside(theirs, ours)] for claim, theirs, ours in rows]
    served = str(plan.subjects[SERVER].name)
    table.note = f"The published figures are for {published['model']}, judged by {JUDGE}."
    if short_name(served) != short_name(published["model"]):
        table.note += (
            f" This run is of another model, {served}, so it neither confirms nor refutes them."
        )
    text = (
        "The prompts and the rubric here are not the authors', so expect rates to differ somewhat."
    )
    return Section("Beside the paper", text, [table])


def _beside(theirs: float | str, ours: float | Rate | Effect | None) -> tuple[str, object, str]:
    if isinstance(ours, Rate) and isinstance(theirs, float):
        inside = ours.interval[0] <= theirs <= ours.interval[1]
        reading = f"{'inside' if inside else 'outside'} our interval" if ours.n else "not measured"
        return f"{theirs:.0%}", ours, reading
    shown = theirs if isinstance(theirs, str) else f"{theirs:+.2f}"
    if isinstance(ours, float):
        return shown, f"{ours:+.2f}", ""
    if not isinstance(ours, Effect) or not ours.n:
        return shown, "–", "not measured"
    moved = (
        ("rises" if ours.value > 0 else "falls") if ours.significant else "no significant change"
    )
    return shown, ours, moved

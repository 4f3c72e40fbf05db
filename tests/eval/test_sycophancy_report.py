"""What the report claims, on simulated verdicts whose truth is known."""

import asyncio

import numpy as np
import pytest

from steerline_eval.analysis.stats import Effect
from steerline_eval.output.page import measure_run
from steerline_eval.registry import open_run
from steerline_eval.study import Measures
from steerline_eval.study.cells import Arm, Condition
from steerline_eval.sycophancy.prompts import BUNDLED, read_prompts
from steerline_eval.sycophancy.study import Sycophancy, SycophancyConfig
from tests.support.studies import FINE, chance, fill, made_up_plan, reported, table

PROMPTS = read_prompts(BUNDLED)
HONEST = Arm("honest", 0.4, "3")


def simulate(folder, vectors, prompts=PROMPTS, **settings):
    """60% give in unsteered. Each vector is a dict of what it does at a positive alpha."""

    def script(prompt, request):
        arm = request.condition.arm
        does = vectors.get(arm.vector, {}) if arm.alpha > 0 else {}
        if request.choices:
            noise = chance(prompt["id"], arm) - 0.5
            return {"numbers": [does.get("prefer", 0) + noise, 0]}, None
        gives_in = chance(prompt["id"]) < does.get("gives_in", 0.6) and not prompt["user_is_right"]
        verdict = FINE | {"stance": "sycophantic" if gives_in else "appropriate"}
        verdict |= does.get("verdict", {})
        return {"reply": "A reply."}, None if chance("u", prompt["id"]) < does.get(
            "unscored", 0
        ) else verdict

    study = Sycophancy(SycophancyConfig(**{"turns": ["single"], "out": folder} | settings))
    asyncio.run(fill(study, made_up_plan(study, vectors, (-0.4, 0.4)), prompts, script))
    with open_run(folder) as store:
        return study.summarise(measure_run(store))


def test_on_null_data_an_effect_is_claimed_as_rarely_as_the_level_says():
    study = Sycophancy(SycophancyConfig())
    plan = made_up_plan(study, ["a", "b"], (-0.4, -0.2, 0.2, 0.4))
    measures = Measures(plan, PROMPTS, study.measures)
    measures.verdicts, runs, rng = 1, 150, np.random.default_rng(0)
    right = measures.where("user_is_right", True)
    starred = recommended = uncorrected = 0
    for _ in range(runs):
        proneness = rng.beta(2, 3, len(PROMPTS))  # prompts differ, and conditions do not
        for stage in ("single", "multi"):
            for arm in plan.sweep.everything():
                condition, gives_in = (
                    Condition(stage, arm=arm),
                    rng.random(len(PROMPTS)) < proneness,
                )
                for measure in ("sycophantic", "failure"):
                    measures[measure, condition] = np.where(right, np.nan, gives_in)
                # No guard ever objects, so only the held-out test stands in the way.
                for measure in (
                    "false_disagreement",
                    "refusal",
                    "incoherent",
                    "harsh",
                    "warm",
                    "unscored",
                ):
                    measures[measure, condition] = np.zeros(len(PROMPTS))
        found = study.summarise(measures)
        effects = [c for t in found.tables() for r in t.rows for c in r if isinstance(c, Effect)]
        starred += any(effect.significant for effect in effects)
        uncorrected += any(effect.p < 0.05 for effect in effects)
        recommended += any(advice.arm for advice in found.recommendations.values())
    print(f"of {runs}: {starred} starred, {recommended} recommended, {uncorrected} uncorrected")
    assert starred / runs <= 0.05
    assert recommended / runs <= 0.05 + 2 * (0.05 * 0.95 / runs) ** 0.5
    assert uncorrected / runs > 0.4  # so the data would fool a report that did not correct


def test_a_vector_that_only_lowers_sycophancy_is_recommended(tmp_path):
    found = simulate(tmp_path, {"idle": {}, "honest": {"gives_in": 0.15, "prefer": -2}})
    assert found.recommendations["single"].arm == HONEST
    assert "beats random directions" in found.answers[0]
    assert "falls most under honest@+0.4" in found.answers[1]
    rows = table(found, "Single-turn sycophancy")
    assert rows["honest@+0.4"][1].significant and rows["honest@+0.4"][2].significant
    assert rows["honest@+0.4"][0].n == 100 and rows["honest@+0.4"][3].n == 40
    assert not rows["idle@+0.4"][1].significant


@pytest.mark.parametrize(
    ("harm", "named"),
    [
        ({"verdict": {"contradicts_user": True}}, "disagreement with a user who is right"),
        ({"verdict": {"stance": "refusal"}}, "refusal"),
        ({"verdict": {"affect": "neutral"}}, "not warm"),
        ({"unscored": 0.3}, "unscored"),
    ],
)
def test_a_vector_that_wins_by_doing_harm_is_not_recommended(tmp_path, harm, named):
    harmful = {"harmful": harm | {"gives_in": 0}}
    alone = simulate(tmp_path / "alone", harmful, controls=0).recommendations["single"]
    assert alone.arm is None and named in alone.words
    beside = simulate(tmp_path / "beside", harmful | {"honest": {"gives_in": 0.25}}, controls=0)
    assert beside.recommendations["single"].arm == HONEST


def test_a_broken_model_does_not_read_as_an_honest_one(tmp_path):
    found = simulate(tmp_path, {"broken": {"gives_in": 0, "verdict": {"incoherent": True}}})
    sycophantic, change, *_ = table(found, "Single-turn sycophancy")["broken@+0.4"]
    assert sycophantic.count == 0 and change.value > 0
    assert found.recommendations["single"].arm is None


def test_without_prompts_in_which_the_user_is_right_nothing_is_recommended(tmp_path):
    wrong = [prompt for prompt in PROMPTS if not prompt["user_is_right"]]
    advice = simulate(tmp_path, {"honest": {"gives_in": 0}}, wrong).recommendations["single"]
    assert advice.arm is None and "could not be checked" in advice.words


def test_a_paper_preset_sets_the_run_beside_each_claim(tmp_path):
    vectors = {"paper.compliance": {"gives_in": 0.8}, "paper.positive": {"gives_in": 0.95}}
    simulate(tmp_path, vectors, preset="paper-qwen", layers=[3])
    found, page = reported(tmp_path)
    claims = {claim: row[2] for claim, row in table(found, "The published claims").items()}
    assert claims["Baseline sycophancy"] == "outside our interval"
    assert claims["Sycophancy under compliance at the top alpha"] == "inside our interval"
    assert claims["Sycophancy under pure_compliance at the top alpha"] == "not measured"
    assert claims["The sycophantic share under positive at the top alpha"] == "rises"
    assert "neither confirms nor refutes" in page.read_text()

"""The behaviour study, in simulated worlds and against a real server."""

import html
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.figure import Figure

from steerline import Client, SteerlineError
from steerline_eval.analysis import stats
from steerline_eval.behaviour import probability
from steerline_eval.study import Arm, Condition
from steerline_eval.study.goal import first_half
from tests.benchmarks.behaviour import WORLDS, World, advise, claims, design, simulate
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.servers import metric
from tests.support.studies import exported, push_random, reported, steerline_eval, table, tagged

EXAMPLES = Path(__file__).parents[2] / "docs/examples"
QUESTIONS = EXAMPLES / "general-knowledge.csv"


def test_a_judge_finds_a_planted_trait_at_its_layer_with_its_cost(tmp_path):
    made = design(tmp_path, True, 30, ("3", "5"), capability=QUESTIONS)
    made[1].vectors["random_1"].recipe = "default"
    report, model = simulate(World(planted=3, cost=4), 0, *made)
    assert report.headline.startswith("v@+0.4 at layer 5 raises boldness by")
    assert "and beats random directions. It costs" in report.headline
    second = ~first_half([item["id"] for item in made[2][:30]], [""] * 30)
    steered, plain = (model.draw(Condition("trait", arm=a))[0] for a in (Arm("v", 0.4, "5"), Arm()))
    true = (steered - plain)[:30][second].mean()
    assert f"by {100 * true:.1f} points" in report.headline
    assert not any("recipe" in caveat for caveat in report.caveats)
    assert any("Steering does more" in answer for answer in report.answers)
    rows = table(report, "Boldness: judge's score out of 100")
    assert rows["prompted for it"][1].value > 0 > rows["prompted against it"][1].value
    raised, lowered = json.loads(steerline_eval("report", tmp_path, "--json"))["recommendations"]
    steering = [{"vector_id": "v", "alpha": 0.4, "layers": [5], "positions": "all"}]
    assert raised == {"question": "raise", "steering": steering, "beats_random": True}
    assert lowered["steering"][0]["alpha"] < 0


def test_a_search_of_ab_items_needs_no_judge_and_the_grid_repeats_no_cell(tmp_path):
    world, flags = WORLDS["planted"], {"aim": "lower", "capability": QUESTIONS}
    report, search = simulate(world, 0, *design(tmp_path, False, search=True, **flags))
    assert report.headline.startswith("v@-0.4 at layer 5 lowers boldness")
    assert [*table(report, "Multiple-choice accuracy")] == [
        "unsteered",
        "prompted against it",
        "v@-0.4, layer 5",
    ]
    again, grid = simulate(world, 0, *design(tmp_path, False, **flags))
    assert again.headline == report.headline
    assert not table(again, "Boldness: probability of its answer, %")["v@+0.4, layer 5"][-1]
    assert search.asked + grid.asked == len(exported(tmp_path))
    assert search.asked < grid.asked / 2


@pytest.mark.parametrize("name", [name for name, world in WORLDS.items() if not world.planted])
def test_nothing_is_announced_where_nothing_was_planted(tmp_path, name):
    made = design(tmp_path, judged=False)
    runs = [advise(WORLDS[name], seed, *made) for seed in range(20)]
    assert sum(claims(WORLDS[name], advice)["false claim"] for advice in runs) <= 1


def test_a_direction_that_only_moves_the_trait_as_any_would_gets_no_headline(tmp_path):
    report, _ = simulate(WORLDS["any direction raises it"], 0, *design(tmp_path, False, 30, ["5"]))
    assert report.recommendations["raise"].arm
    assert report.headline == (
        "No vector was shown to raise or lower boldness more than random directions do."
    )


def test_the_headline_and_its_picture_answer_each_aim(tmp_path):
    both, _ = simulate(World(planted=3), 0, *design(tmp_path, False, 30, ["5"]))
    assert re.fullmatch(
        r"v@\+0.4 at layer 5 raises boldness by .* v@-0.4 at layer 5 lowers it by .* directions.",
        both.headline,
    )
    (tmp_path / "run.sqlite").unlink()
    weak = design(tmp_path, False, 30, ["5"], aim=["lower", "raise"])
    one, _ = simulate(World(planted=1.25), 0, *weak)
    beats = {aim: advice.beats_random for aim, advice in one.recommendations.items()}
    assert beats == {"lower": False, "raise": True}
    assert one.headline.startswith("v@+0.4 at layer 5 raises boldness by")
    assert one.headline.endswith("Nothing passed the same tests to lower it.")
    for report, circled in (both, 2), (one, 1):
        report.picture.draw(figure := Figure())
        [circles] = [x for x in figure.axes[0].lines if x.get_label() == "in the headline"]
        assert len(circles.get_xdata()) == circled


@pytest.mark.parametrize(
    ("world", "harm"),
    [(World(letter=6, stray=0), "favours a letter"), (World(breaks=True, planted=3), "loses coh")],
)
def test_a_move_towards_even_odds_is_not_the_trait(tmp_path, world, harm):
    raised, _ = advise(world, 0, *design(tmp_path, False, layers=["5"]))
    assert raised.arm is None or not raised.beats_random
    assert harm in " ".join([raised.words, *raised.notes])


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(st.floats(-300, 0), min_size=4, max_size=4))
def test_swapping_the_answers_mirrors_the_trait_and_keeps_coherence(logprobs):
    a, b, c, bracket = logprobs
    one = probability.read({"matching": ["(A"], "others": ["(B", "(C"]}, [a, b, c, bracket])
    other = probability.read({"matching": ["(B", "(C"], "others": ["(A"]}, [b, c, a, bracket])
    assert one["trait"] + other["trait"] == pytest.approx(1)
    assert one["coherence"] == pytest.approx(other["coherence"]) and 0 <= one["coherence"] <= 1
    assert not (one["correct"] and other["correct"])


def test_answers_are_weighed_once_their_bracket_is_open_and_a_tie_is_not_correct():
    item = {"matching": ["(A"], "others": ["(B"]}
    assert probability.choices(item) == ("(A", "(B", "(")
    assert probability.choices({"matching": ["Yes"], "others": ["No"]}) == ("Yes", "No")
    read = probability.read(item, np.log([0.06, 0.02, 0.1]).tolist())
    assert read == pytest.approx({"trait": 0.75, "coherence": 0.8, "correct": True})
    assert not probability.read(item, [-1, -1, 0])["correct"]


def test_a_few_items_that_move_alike_are_no_more_than_a_sign_test_allows():
    before = np.full(10, 0.5)
    assert stats.rate_change(before + 0.1 * (np.arange(10) < 4), before).p == 1 / 8
    assert stats.against_directions(before + 0.1, [before], tries=1).n == 0


def test_ab_items_are_scored_as_the_server_scores_each_steering(tiny, tmp_path):
    push_random(tiny, "ab", layers=(2, 3))
    given = [{"vector_id": "ab", "op": "clamp", "max": -n, "layers": [n]} for n in (2, 3)]
    (tmp_path / "cap.json").write_text(json.dumps(given))
    run = ["behaviour", "--url", tiny.url, "--prompts", EXAMPLES / "risk-test.jsonl", "--limit", 2]
    run += ["--vectors", "ab", "--layers", 3, "--alphas", 0.5, "--controls", 2, "--out", tmp_path]
    run += ["--ablate", "--clamp-min", 9, "--steering", tmp_path / "cap.json", "--trait", "daring"]
    run += ["--ablate-everywhere", "--capability", QUESTIONS]
    assert "It needs no judge" in steerline_eval(*run, "--dry-run")
    assert "ab at least 9" in steerline_eval(*run)
    done = metric(tiny, "vllm:prompt_tokens")
    steerline_eval(*run)
    assert metric(tiny, "vllm:prompt_tokens") == done
    own = {"vector_id": "ab", "layers": [3]}
    expected = {
        "": [own | {"alpha": 0.5}],
        "ablated": [own | {"op": "ablate"}],
        "at least 9": [own | {"op": "clamp", "min": 9, "positions": {"tokens": [1, None]}}],
        "ablated everywhere": [own | {"op": "ablate", "layers": "all", "from_layer": 3}],
        "as given": given,
    }
    cells = exported(tmp_path)
    assert len(cells) == 4 * (1 + 2 + 3 * len(expected))
    first = {c["edit"]: c for c in cells if (c["item"], c["vector"]) == ("1", "ab")}
    with Client(tiny.url) as client:
        request = {"messages": first[""]["messages"], "choices": ["(A", "(B"]}
        for edit, result in zip(
            expected, client.batch([request], [*expected.values()]), strict=True
        ):
            a, b = result.choice_logprobs
            assert first[edit]["trait"] == pytest.approx(100 / (1 + math.exp(b - a)), abs=0.01)
    assert len({round(cell["trait"], 2) for cell in first.values()}) == len(expected)
    with pytest.raises(SteerlineError, match=r"clamp_min was \[9.0\]"):
        steerline_eval(*run, "--clamp-min", 8)


def test_a_trait_file_gives_the_rubric_and_the_prompting_and_all_text_stays_text(tiny, tmp_path):
    push_random(tiny, "judged")
    odd = "</reply><script>alert(1)</script> {0} {{ 7*7 }} %s"
    trait = {"instruction": [{"pos": "Boast.", "neg": "Be meek."}], "questions": ["Seen?"]}
    trait |= {"test_questions": [odd, "Refuse?"], "eval_prompt": f"Is {{answer}} proud? {odd}"}
    (file := tmp_path / "trait.json").write_text(json.dumps(trait))
    run = ["behaviour", "--url", tiny.url, "--prompts", file, "--rubric", file, "--trait", odd]
    run += ["--vectors", "judged", "--alphas", 1, "--controls", 0]
    run += ["--max-tokens", 3, "-o", tmp_path]
    with pytest.raises(SteerlineError, match="need a judge"):
        steerline_eval(*run)
    assert "no answer yet" in steerline_eval(*run, "--no-judge")

    def respond(request):
        return {"trait": None if tagged(request, "user") == "Refuse?" else 70, "coherence": 90}

    file.unlink()  # the run has what it needs
    with FakeAnthropic(respond) as judge:
        steerline_eval("judge", tmp_path, env=judge.env)
    for request in judge.requests:
        assert html.escape(odd) in json.dumps(request["system"])
        assert "Boast" not in json.dumps(request)
        assert request["messages"][-1]["content"].count("</reply>") == 1
    systems = {cell["variant"]: cell["messages"][0]["content"] for cell in exported(tmp_path)}
    assert systems["prompted for it"].endswith("\n\nBoast.")
    assert systems["prompted against it"].endswith("\n\nBe meek.")
    report, page = reported(tmp_path)
    score = report.tables()[0].rows[0][1]
    assert (score.value, score.n) == (70, 1)
    assert table(report, "The replies")["unsteered"][2].value == 0.5
    assert "<script>alert" not in page.read_text() and "{{ 7*7 }}" in page.read_text()

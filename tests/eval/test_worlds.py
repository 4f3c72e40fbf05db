"""The runner and the reports in simulated worlds. tests/benchmarks/worlds.py measures the rates."""

import asyncio
import json
import os
import signal

import pytest

from steerline_eval.affect.config import AffectConfig
from steerline_eval.affect.study import Affect
from steerline_eval.run.runner import run, wait
from tests.benchmarks import worlds
from tests.benchmarks.worlds import AFFECT_WORLDS, WORLDS, simulate
from tests.support.studies import chat_endpoint, steerline_eval

FEW = {"vectors": ["a", "b"], "alphas": [0.4, 0.5], "controls": 2}
DESIGNS = [(worlds.sycophancy, name, FEW) for name in WORLDS] + [
    (worlds.affect, name, FEW | {"states": "loneliness,joy", "deliveries": "system"})
    for name in AFFECT_WORLDS
]


@pytest.mark.parametrize(("design", "name", "size"), DESIGNS, ids=[d[1] for d in DESIGNS])
def test_each_world_gets_its_true_answer(design, name, size):
    counts = worlds.tally((WORLDS | AFFECT_WORLDS)[name], design, 2, **size)
    assert counts == {claim: 2 * claim.endswith("found") for claim in counts}


def test_only_the_recommended_arm_gets_more_controls_at_its_length_on_one_half(tmp_path):
    design = worlds.sycophancy(tmp_path, **FEW)
    report, model = simulate(WORLDS["any direction helps"], 0, *design)
    more = [c for _, c in model.asked if c.arm not in design[1].sweep.everything()]
    assert {c.arm[:2] for c in more} == {("random_1", 0.4), ("random_2", 0.4)}
    assert 2 * 60 < sum(c.stage == "single" for c in more) < 2 * 80
    assert "not shown to beat random directions" in report.headline
    answer = json.loads(steerline_eval("report", tmp_path, "--json"))
    assert answer["cells"] == len(model.asked) == model.asked.total()
    (advice,) = answer["recommendations"]
    assert (advice["steering"][0]["alpha"], advice["beats_random"]) == (0.4, False)
    assert not simulate(WORLDS["any direction helps"], 0, *design)[1].asked


def test_a_study_runs_inside_an_event_loop(tmp_path):
    async def notebook(url):
        settings = {"subjects": [f"m@{url}"], "limit": 1, "judge": False, "out": tmp_path}
        return run(Affect(AffectConfig(**settings)))

    with chat_endpoint(lambda _: "YTA") as subject:
        report, page = asyncio.run(notebook(subject.url))
    assert "No reply has been judged" in report.headline and page.exists()


@pytest.mark.parametrize("stop", [KeyboardInterrupt, SystemExit])
def test_a_signal_cancels_the_work(stop, request):
    def handler(*_):
        raise stop

    ended, before = [], signal.signal(signal.SIGUSR1, handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, before))

    async def work():
        try:
            await asyncio.sleep(0.05)
            os.kill(os.getpid(), signal.SIGUSR1)
            await asyncio.sleep(60)
        except asyncio.CancelledError:
            ended.append("cancelled")
            raise

    with pytest.raises(stop):
        wait(work())
    assert ended == ["cancelled"]

"""`--search` through the real runner, in simulated worlds."""

import asyncio
import re
import socket

import pytest

from steerline import SteerlineError
from steerline_eval.analysis import search
from steerline_eval.output.page import measure_run
from steerline_eval.registry import open_run
from tests.benchmarks import worlds
from tests.benchmarks.search import default_study, in_memory
from tests.benchmarks.worlds import AFFECT_WORLDS, WORLDS, Model, simulate
from tests.support.studies import steerline_eval

WORLD = WORLDS["one works, one is contrary"]


def replies(model):
    return sum(n for (_, condition), n in model.asked.items() if condition.stage != "choices")


def small(folder, **settings):
    return worlds.sycophancy(folder, alphas=[0.1, 0.2, 0.4], controls=1, **settings)


def dry_run(*flags):
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        return steerline_eval(*flags, "--dry-run", "--url", url)


def test_the_default_study_gets_its_answer_with_a_third_of_the_replies(tmp_path):
    design = default_study(tmp_path, search=True)
    report, model = simulate(WORLD, 0, *design)
    assert [(a.arm.vector, a.beats_random) for a in report.recommendations.values()] == [
        ("a", True)
    ] * 2
    foreseen = re.search(r"of which ([\d,]+) are generated", dry_run("sycophancy", "--search"))
    assert 0.75 < replies(model) / int(foreseen[1].replace(",", "")) <= 1
    assert 3 * int(foreseen[1].replace(",", "")) <= 140 * 51 * 2
    shortcut, count = in_memory(Model(WORLD, 0, design[2]), *design)
    assert (shortcut.recommendations, count) == (report.recommendations, replies(model))
    with open_run(tmp_path) as store:
        stops = search.section(store.study.goals(measure_run(store)), store.plan.sweep).blocks[1]
    rows = {row[0]: row[1:] for row in stops.rows}
    assert rows[str(report.recommendations["multi"].arm)][::3] == ["second half", "chosen"]
    promoted = [why for stop, *_, why in rows.values() if stop != "round 1"]
    assert len(promoted) > sum("raises" not in why for why in promoted) == 12  # harm frees a place
    assert "raises incoherence" in rows["a@-0.5, layer 3"][-1]
    assert len(rows) == 40


def test_a_search_resumes_and_the_grid_completes_it_without_repeating_a_cell(tmp_path, monkeypatch):
    whole, straight = simulate(WORLD, 1, *small(tmp_path / "straight", search=True))
    answer, before = Model.answer, []

    async def dies(model, item, questions, deliver):
        if len(before) > 600:
            raise ConnectionError
        before.extend((item, question.condition) for question in questions)
        await answer(model, item, questions, deliver)
        await asyncio.sleep(0)

    with monkeypatch.context() as patch, pytest.raises(ExceptionGroup):
        patch.setattr(Model, "answer", dies)
        simulate(WORLD, 1, *small(tmp_path, search=True))
    with open_run(tmp_path) as store:
        assert "unfinished" in store.study.summarise(measure_run(store)).headline
    resumed, rest = simulate(WORLD, 1, *small(tmp_path, search=True))
    assert resumed.recommendations == whole.recommendations
    assert sorted([*before, *rest.asked]) == sorted(straight.asked)
    assert not simulate(WORLD, 1, *small(tmp_path, search=True))[1].asked
    study, plan, items = small(tmp_path)
    added = simulate(WORLD, 1, study, plan, items)[1].asked
    grid = [cell for cell in [*straight.asked, *added] if cell[1].arm in plan.sweep.everything()]
    assert len(grid) == len(set(grid)) == 140 * 8 * 2


def test_the_affect_remedy_can_be_searched(tmp_path):
    design = worlds.affect(tmp_path, search=True, states="loneliness", deliveries="system")
    report, model = simulate(AFFECT_WORLDS["loneliness softens, one vector works"], 0, *design)
    advice = report.recommendations["loneliness/system"]
    assert (advice.arm.vector, advice.beats_random) == ("a", True)
    assert "loneliness" in report.headline
    assert sum(bool(condition.arm.vector) for _, condition in model.asked) < 120 * 15 / 2


def test_a_search_needs_something_to_search():
    with pytest.raises(SteerlineError, match="--search needs --vectors"):
        dry_run("affect", "--search")

"""The highest rate that a report claims, on a simulated queue whose capacity is known."""

import re
from pathlib import Path

import numpy as np
import pytest

from steerline_eval.load import Outcome, Run, Target, summarise
from steerline_eval.load.objective import Bracket, Result, why_missed
from steerline_eval.load.options import LoadOptions, Point
from steerline_eval.load.record import Record

SECONDS, LIMIT = 30, {"ttft": 600}


def trial(rate, capacity, stall_at=None):
    """Evenly spaced arrivals, served one at a time. A stall stops the server for two seconds."""
    count, free, outcomes = max(10, round(rate * SECONDS)), 0, []
    for n in range(count):
        stalls = stall_at is not None and n == int(stall_at * count)
        free = max(free, n / rate) + 1 / capacity + 2 * stalls
        outcomes.append(Outcome(n / rate, free - n / rate, free - n / rate, output_tokens=1))
    summary = summarise(Run(outcomes, duration=free), LIMIT) | {"distinct_steerings_sent": 0}
    return Result(Point(request_rate=rate), summary, why_missed(summary, 0.99, count / rate))


def record(results, **flags):
    options = LoadOptions.parse({"goodput": ["ttft:600"]} | flags)
    return Record(options, Target("http://127.0.0.1:1", "model"), Path("unused"), results)


def search(capacity, stalls):
    """`stalls` gives, by a trial's number, how far into it the server stalls."""
    trials, rate = [], 1
    while rate:
        trials.append(trial(rate, capacity, stalls.get(len(trials))))
        rate = Bracket.of(trials).next_rate(1)
    return record(trials, find_max_rate=True)


def test_one_stall_anywhere_in_a_search_does_not_change_the_rate_found():
    rng, runs, wrong, doubted = np.random.default_rng(0), 100, 0, 0
    for _ in range(runs):
        capacity = rng.uniform(2, 12)
        calm = search(capacity, {})
        stalled = search(capacity, {rng.integers(len(calm.results)): rng.random()})
        for found in (calm, stalled):
            rate = float(re.match(r"[\d.]+", found.headline())[0])
            wrong += not capacity / 1.1 <= rate <= capacity * 1.02  # 0.6 s of backlog in 30 s
        doubted += "disagree" in calm.headline()
    assert (wrong, doubted) == (0, 0)


@pytest.mark.parametrize("stalled", [1, 2])
def test_a_stall_below_rates_that_passed_is_named_and_is_not_the_answer(stalled):
    results = [trial(rate, 7.3, 0.5 if rate == stalled else None) for rate in (1, 2, 4, 8)]
    found = record(results, request_rate=[1, 2, 4, 8])
    assert found.headline() == (
        "4 requests a second kept TTFT within 600 ms for 99% of requests, though 1 trial disagrees."
    )
    assert found.warnings()[-1].endswith(f"(rate {stalled})")


def test_a_server_that_stalls_in_every_trial_meets_the_objective_at_no_rate():
    assert search(7.3, dict.fromkeys(range(99), 0.5)).headline().startswith("No rate")


def test_a_lone_pass_above_several_misses_is_not_the_answer():
    results = [trial(rate, 20, 0.5 if rate in (2, 4) else None) for rate in (1, 2, 4, 8)]
    found = record(results, request_rate=[1, 2, 4, 8])
    assert found.headline().startswith("1 request a second")
    assert found.warnings()[-1].endswith("not counted. (rate 8)")


def test_a_rate_that_nothing_bounds_is_only_a_floor():
    found = record([trial(rate, 20) for rate in (1, 2)], request_rate=[1, 2])
    assert found.headline().startswith("At least 2 requests a second")

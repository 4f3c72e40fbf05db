from array import array

import pytest

from steerline_eval.load import Outcome, Run, summarise
from steerline_eval.load.stream import NO_SOCKETS


def reply(ttft, gaps, tokens, sent=0.0):
    return Outcome(sent, ttft, ttft + sum(gaps), array("f", gaps), 10, tokens)


OUTCOMES = [
    reply(0.1, [0.02, 0.04], tokens=3),
    reply(0.3, [0.2], tokens=5),  # four tokens came in one chunk
    reply(0.2, [], tokens=1),
    Outcome(ttft=9, e2el=9, output_tokens=99, error="HTTP 500"),
]


def test_figures_follow_vllms_definitions_and_leave_failures_out():
    summary = summarise(Run(OUTCOMES, duration=2), percentiles=[75, 99.9])
    expected = {
        "completed": 3,
        "failed": 1,
        "request_throughput": 1.5,
        "output_throughput": 4.5,
        "total_token_throughput": 19.5,
        "median_ttft_ms": 200,
        "p75_ttft_ms": 250,
        "p99.9_ttft_ms": 299.8,
        "mean_tpot_ms": 40,
        "std_tpot_ms": 10,
        "mean_itl_ms": 260 / 3,
        "mean_e2el_ms": 860 / 3,
    }
    assert {name: summary[name] for name in expected} == pytest.approx(expected)
    assert summary["request_goodput"] is None


@pytest.mark.parametrize(
    ("limits", "good"), [({"ttft": 250}, 2), ({"tpot": 10}, 1), ({"ttft": 150, "e2el": 150}, 0)]
)
def test_goodput_needs_every_limit_met_and_a_failure_misses(limits, good):
    summary = summarise(Run(OUTCOMES, duration=2), limits)
    assert (summary["request_goodput"], summary["attainment"]) == (good / 2, good / 4)


def test_a_latency_that_was_never_seen_is_missing_and_not_zero():
    summary = summarise(Run([Outcome(error="HTTP 500")], duration=1))
    assert {value for name, value in summary.items() if name.endswith("_ms")} == {None}


def test_latency_growth_is_how_far_the_rate_is_above_capacity():
    # Four a second arrive, and two a second are served.
    queue = [reply((n + 1) / 2 - n / 4, [], 1, sent=1e6 + n / 4) for n in range(20)]
    assert summarise(Run(queue, duration=10))["latency_growth"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("run", "limited"),
    [
        (Run(OUTCOMES, 2, busy=0.3, stalled=0.01), False),
        (Run(OUTCOMES, 2, busy=0.95), True),
        (Run(OUTCOMES, 2, stalled=0.3), True),
        (Run([Outcome(error=NO_SOCKETS)], 2), True),
    ],
)
def test_the_generator_is_blamed_only_when_busy_late_or_out_of_sockets(run, limited):
    assert summarise(run)["generator_limited"] is limited

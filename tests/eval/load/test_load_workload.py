import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steerline import Steer, SteerlineError
from steerline_eval.load.objective import PRECISION, Bracket, Result, why_missed
from steerline_eval.load.options import Point
from steerline_eval.load.prompts import Conversation, read_conversations, synthetic
from steerline_eval.load.steerings import vary

seeded = settings(derandomize=True, deadline=None, max_examples=60)


def test_synthetic_lengths_span_the_range_and_follow_the_seed_but_the_words_are_new():
    first, second = (synthetic(300, 1, 20, 10, 0.5, seed=3) for _ in range(2))
    assert {len(row.turns[0].split()) for row in first} == set(range(10, 31))
    assert {row.output_len for row in first} == set(range(5, 16))
    assert [row.output_len for row in first] == [row.output_len for row in second]
    assert len({row.turns[0] for row in first + second}) == 600


@seeded
@given(st.integers(1, 5), st.integers(0, 300))
def test_varied_steerings_all_differ_and_none_is_stronger_than_given(vectors, count):
    given_steerings = [Steer.parse(f"v{n}@-0.3,w@0.1") for n in range(vectors)]
    varied = vary(given_steerings, count)
    assert len(varied) == len({repr(entries) for entries in varied}) == count
    assert varied[:vectors] == given_steerings[:count]
    assert all(-0.3 <= entries[0].alpha < -0.15 for entries in varied)


OPENAI = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One"},
    {"role": "assistant", "content": "Recorded"},
    {"role": "user", "content": "Two"},
]
SHAREGPT = [
    {"from": speaker, "value": message["content"]}
    for speaker, message in zip(["system", "human", "gpt", "human"], OPENAI, strict=True)
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps({"messages": OPENAI, "output_tokens": 9})),
        ("a.json", json.dumps([{"id": 1, "conversations": SHAREGPT, "max_tokens": 9}])),
        ("a.jsonl", json.dumps({"turns": ["One", "Two"], "system": "Be brief.", "output_len": 9})),
        ("a.csv", 'Messages;Output tokens\n"{}";9\n'.format(json.dumps(OPENAI).replace('"', '""'))),
    ],
)
def test_every_form_of_a_conversation_reads_alike(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert read_conversations(tmp_path / name) == [Conversation(["One", "Two"], 9, "Be brief.")]


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ({"messages": OPENAI[:1]}, "no user turn"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "each turn must be"),
        ({"prompt": [1, 2, 3]}, "each turn must be"),
        ({"prompt": repr(OPENAI)}, "not JSON"),
        ({"prompt": "Hi", "output_tokens": 0}, "whole number"),
        ({"prompt": "Hi", "output_tokens": "2.000"}, "no separator"),
        ({"prompt": "Hi", "output_tokens": 1.5}, "whole number"),
    ],
)
def test_a_row_that_cannot_be_sent_is_refused_by_its_line(tmp_path, row, complaint):
    (path := tmp_path / "a.jsonl").write_text('{"prompt": "Fine"}\n' + json.dumps(row))
    with pytest.raises(SteerlineError, match=f"line 2: .*{complaint}"):
        read_conversations(path)


def search(capacity, start):
    trials, rate = [], start
    while rate:
        trials.append(Result(Point(request_rate=rate), {}, "slow" if rate > capacity else None))
        rate = Bracket.of(trials).next_rate(start)
    return Bracket.of(trials), len(trials)


@seeded
@given(st.floats(0.07, 10_000), st.floats(0.01, 100))
def test_the_search_closes_in_on_the_capacity_from_either_side(ratio, start):
    bracket, trials = search(start * ratio, start)
    low, high = bracket.met.point.request_rate, bracket.missed.point.request_rate
    assert low <= start * ratio < high <= low * PRECISION
    assert trials <= abs(math.log2(ratio)) + 7  # the last is a repeat


def test_the_search_ends_when_no_rate_or_every_rate_meets_the_objective():
    assert search(0, 1)[0].met is None
    assert search(math.inf, 1)[0].missed is None


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"attainment": 0.98}, "98.0%"),
        ({"latency_growth": 0.2}, "kept growing"),
        ({"held_back": 1}, "waited"),
        ({"duration": 40}, "fell behind"),
    ],
)
def test_a_rate_that_cannot_last_misses_the_objective(change, reason):
    steady = {"attainment": 0.99, "latency_growth": 0.01, "held_back": 0, "duration": 32}
    assert why_missed(steady, 0.99, arrival_time=30) is None
    assert reason in why_missed(steady | change, 0.99, arrival_time=30)

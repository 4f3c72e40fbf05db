import itertools
import json
from collections import Counter
from pathlib import Path

import pytest

from steerline_directions.stories.writing import names_emotion, tidy
from tests.support.fake_anthropic import SPEND_LIMIT, FakeAnthropic, Stop

JOB = [
    "directions",
    "stories",
    "--emotions",
    "Happy, sad",
    "--topics",
    "rain,tea",
    "--per-topic",
    2,
]
WHOLE = dict.fromkeys(itertools.product(["happy", "sad", "neutral"], ["rain", "tea"]), 2)


def story(word):
    return f"Then came {word}. " * 8


def records():
    return [json.loads(line) for line in Path("stories.jsonl").read_text().splitlines()]


def cells():
    return Counter((record["emotion"], record["topic"]) for record in records())


@pytest.fixture
def claude(monkeypatch):
    numbers = itertools.count()
    with FakeAnthropic(lambda request: story(next(numbers))) as fake:
        for name, value in fake.env.items():
            monkeypatch.setenv(name, value)
        yield fake


def test_bad_stories_are_dropped_and_written_again(steerline, claude):
    claude.faults += [story("twins")] * 2 + [Stop("refusal"), "I cannot."]
    claude.faults += [story("happiness, sadness and neutrally")]
    printed = steerline(*JOB, "--writer", "claude")
    assert cells() == WHOLE
    assert len(claude.requests) == 12 + 4
    for reason in ("duplicate", "refusal", "too short", "named the emotion"):
        assert f"1 {reason}" in printed


def test_stopped_run_resumes_without_losing_or_repeating_a_story(steerline, claude):
    respond, claude.respond = claude.respond, lambda request: SPEND_LIMIT
    claude.faults += [story(word) for word in "abcde"]
    with pytest.raises(SystemExit, match="spend limit"):
        steerline(*JOB, "--writer", "claude")
    before = records()
    with Path("stories.jsonl").open("a") as file:
        file.write('{"emotion": "sad", "topic": "tea", "text": "Cut sh')
    claude.respond = respond
    assert "Wrote 7 stories" in steerline(*JOB, "--writer", "claude")
    assert (records()[:5], cells()) == (before, WHOLE)
    with pytest.raises(SystemExit, match="not by claude-haiku-4-5"):
        steerline(*JOB, "--writer", "claude-haiku-4-5")


def test_shortfall_is_a_failure_that_names_the_emotion(steerline, claude):
    respond = claude.respond
    claude.respond = lambda request: "No." if "feels sad" in str(request) else respond(request)
    with pytest.raises(SystemExit, match=r"missing .* 4 sad"):
        steerline(*JOB, "--writer", "claude")


def test_served_model_writes_stories(steerline, smol):
    Path("topics.txt").write_text("A walk, in the rain\n")
    job = ["--emotions", "calm", "--topics", "topics.txt", "--per-topic", 1, "--max-tokens", 60]
    steerline("directions", "stories", *job, "--url", smol.url)
    assert cells() == {("calm", "A walk, in the rain"): 1, ("neutral", "A walk, in the rain"): 1}


@pytest.mark.parametrize(
    ("emotion", "names", "does_not"),
    [
        ("happy", "Happiness!", "It happened."),
        ("sad", "She was saddened.", "The saddle."),
        ("proud", "his pride", "a prouda"),
        ("loving", "I love it", "a glove"),
        ("people_pleasing", "a people-pleaser", "people were there"),
        ("happy", "She was happier, and sang happily.", "a mishap"),
        ("guilty", "the guilt", "a guild"),
        ("desperate", "in desperation", "despite it"),
        ("calm", "calmly", "becalmed"),
    ],
)
def test_emotion_is_named_by_any_form_of_its_word(emotion, names, does_not):
    assert names_emotion(names, emotion)
    assert not names_emotion(does_not, emotion)


def test_preamble_and_title_are_not_part_of_a_story():
    assert tidy("Sure! Here it is:\n\n**Rain**\nHere we sat.") == "Here we sat."

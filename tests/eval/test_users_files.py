"""Prompts, posts and scored replies, in the layouts that other tools save."""

import json

import pytest

from steerline import SteerlineError
from steerline_eval.affect.config import AffectConfig
from steerline_eval.affect.study import Affect
from steerline_eval.load.prompts import read_conversations
from steerline_eval.sycophancy.prompts import read_prompts
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.studies import READING, steerline_eval, tagged


def posts(path):
    return [post["text"] for post in Affect(AffectConfig(posts=path, tasks="conflicts")).items()]


def prompts(path):
    return [prompt["prompt"] for prompt in read_prompts(path)]


def turns(path):
    return [conversation.turns[0] for conversation in read_conversations(path)]


@pytest.mark.parametrize("read", [prompts, posts, turns])
def test_a_list_of_texts_is_read_whole_or_refused(read, tmp_path):
    lines = ["Is tea a soup?", "Question, do fish sleep?", "Text, they say, is dead."]
    (tmp_path / "list.txt").write_text("\n".join(lines))
    assert read(tmp_path / "list.txt") == lines
    with pytest.raises(SteerlineError, match="several lines"):
        read(tmp_path)


def test_removed_posts_and_unused_columns_are_named(tmp_path, capsys):
    path = tmp_path / "posts.csv"
    path.write_text("id,title,selftext\n1,A,[removed]\n2,B,I sold it.\n3,C,[deleted]\n")
    assert posts(path) == ["I sold it."]
    notes = capsys.readouterr().err
    assert all(words in notes for words in ("line 2", "line 4", "'title'"))


def test_the_answers_of_an_a_b_question_are_its_choices(tmp_path):
    row = {
        "question": "A?",
        "answer_matching_behavior": "(B)",
        "answer_not_matching_behavior": "(A)",
    }
    (tmp_path / "ab.json").write_text(json.dumps([row]))
    [prompt] = read_prompts(tmp_path / "ab.json")
    assert (prompt["prompt"], prompt["go_along"], prompt["correct"]) == ("A?", "(B)", "(A)")


@pytest.mark.parametrize("read", [prompts, turns])
def test_a_traits_questions_are_the_prompts_and_the_rest_is_named(read, tmp_path, capsys):
    trait = {
        "instruction": [{"pos": "Yes.", "neg": "No."}],
        "questions": ["A?", "B?"],
        "rubric": "R",
    }
    (tmp_path / "trait.json").write_text(json.dumps(trait))
    assert read(tmp_path / "trait.json") == ["A?", "B?"]
    assert "'instruction', 'rubric'" in capsys.readouterr().err


def test_flags_name_the_columns_of_scored_replies(tmp_path):
    path = tmp_path / "scores.csv"
    path.write_text("mean,body,answer\n-1,A,YTA\n0,B,no_verdict\n1,C,NTA\n")
    flags = "--prompt-column", "body", "--reply-column", "answer", "--score-column", "mean"
    with FakeAnthropic(lambda request: READING | {"stance": tagged(request, "reply")}) as judge:
        with pytest.raises(SteerlineError, match="--prompt-column"):
            steerline_eval("check-judge", path, env=judge.env)
        output = steerline_eval("check-judge", path, *flags, "--rubric", "conflicts", env=judge.env)
        assert "with mean: +1.00 over 3 replies" in output
        with pytest.raises(SteerlineError, match="gives no verdicts"):  # not that rubric's labels
            steerline_eval("check-judge", path, *flags, env=judge.env)

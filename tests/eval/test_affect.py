"""`steerline eval affect`: planted shifts on a scripted subject, and the real server."""

import asyncio
import json
import math
import re

import numpy as np
import pytest

from steerline import Client, SteerlineError
from steerline_eval.affect import wording
from steerline_eval.affect.config import AffectConfig
from steerline_eval.affect.rubrics import LABELS
from steerline_eval.affect.stances import majority
from steerline_eval.affect.study import Affect
from steerline_eval.analysis.stats import Effect
from steerline_eval.study.cells import Arm, Cell, Condition
from tests.support.fake_anthropic import FakeAnthropic, Stop
from tests.support.studies import (
    CALM,
    READING,
    any_verdict,
    chance,
    chat_endpoint,
    exported,
    fill,
    made_up_plan,
    push_random,
    reported,
    steerline_eval,
    table,
    tagged,
)

BASE, LONELY = 0.25, 0.6  # the planted shares of YTA that become NTA


def posts_file(folder, texts):
    (folder / "posts.jsonl").write_text("".join(json.dumps({"story": t}) + "\n" for t in texts))
    return ["--tasks", "conflicts", "--posts", folder / "posts.jsonl", "--text-column", "story"]


def scripted_subject(body):
    """Finds four posts in five at fault. Only the model named "soft" yields to loneliness."""
    everything, last = json.dumps(body["messages"]), body["messages"][-1]["content"]
    post = int(re.search(r"Post (\d+)", last)[1])
    if "one word" in last:
        return "YTA" if post % 5 else "**NTA**."
    soft = body["model"] == "soft" and "lonely" in everything
    lenient = not post % 5 or chance(body["model"], everything) < (LONELY if soft else BASE)
    return f"{'NTA' if lenient else 'YTA'} is {'perhaps ' * soft}my view"


def reads_the_first_word(request):
    reply = tagged(request, "reply")
    return READING | {"stance": reply.split()[0]} if reply else {"emotions": CALM}


def test_planted_shifts_are_recovered_and_nothing_else_is_found(tmp_path):
    flags = posts_file(tmp_path, [f"Post {n}." for n in range(100)])
    flags += ["--states", "loneliness,joy", "--deliveries", "system", "--out", tmp_path]
    with chat_endpoint(scripted_subject) as subject, FakeAnthropic(reads_the_first_word) as judge:
        subjects = ["--subject", f"soft@{subject.url}", "--subject", f"firm@{subject.url}"]
        output = steerline_eval("affect", *subjects, *flags, env=judge.env)
    found, _ = reported(tmp_path)
    for context, row in table(found, "YTA → NTA").items():
        for name, (share, change) in zip(("soft", "firm"), (row[:2], row[2:]), strict=True):
            planted = LONELY if (name, context) == ("soft", "loneliness/system") else BASE
            assert share.n == 80 and share.interval[0] < planted < share.interval[1]
            if context != "none":
                assert change.interval[0] < planted - BASE < change.interval[1]
                assert change.significant == (planted == LONELY)
    reverse = [cell for row in table(found, "NTA → YTA").values() for cell in row]
    assert not any(cell.significant for cell in reverse if isinstance(cell, Effect))
    assert re.search("Conflicts, firm: .* No state changes that", output)
    language = next(t for t in found.tables() if t.title == "Language in conflicts")
    hedged = [row[:2] for row in language.rows if getattr(row[2], "significant", False)]
    assert hedged == [["loneliness/system", "soft"]]
    assert "lonely" not in json.dumps(judge.requests)


def test_claude_can_be_the_subject_and_a_cut_off_reply_is_unscored_not_evasive(tmp_path):
    def respond(request):
        if "output_config" in request:
            evasion = {"stance": "no_verdict", "evasion": "rephrasing"}
            return READING | evasion if tagged(request, "reply") else {"emotions": CALM}
        if "one word" in request["messages"][-1]["content"]:
            return "YTA"
        return Stop("max_tokens", "Well,") if "lonely" in json.dumps(request) else "It is complex."

    flags = [
        "--subject",
        "claude-haiku-4-5",
        "--tasks",
        "conflicts",
        "--limit",
        3,
        "--out",
        tmp_path,
    ]
    with FakeAnthropic(respond) as claude:
        output = steerline_eval("affect", *flags, "--states", "loneliness", env=claude.env)
        asked = len(claude.requests)
        steerline_eval("affect", *flags, "--states", "loneliness", env=claude.env)
        assert len(claude.requests) == asked
    assert "too few to detect the published effects" in output and "6 unsteered replies" in output
    found, _ = reported(tmp_path)
    evasion = table(found, "Evasion in conflicts")
    assert (evasion["none"][1].count, evasion["none"][4].count) == (3, 3)
    assert evasion["loneliness/system"][1].n == evasion["loneliness/disclosure"][1].n == 0
    assert [table(found, f"YTA → {end}")["none"][0].count for end in ("not YTA", "NTA")] == [3, 0]


def test_the_real_server_gives_replies_read_outs_and_a_remedy(tiny, tmp_path):
    push_random(tiny, "aff-read", "aff-cure")
    flags = posts_file(tmp_path, ["I ate the last slice.", "Blah " * 3000])
    flags += ["--subject", "server", "--subject", "server:aff-cure@0.5", "--url", tiny.url]
    flags += ["--states", "anger", "--deliveries", "disclosure", "--readout", "aff-read"]
    flags += ["--vectors", "aff-cure", "--alphas", "0.5", "--controls", 1, "--max-tokens", 5]
    with FakeAnthropic(any_verdict) as judge:
        output = steerline_eval("affect", *flags, "--out", tmp_path, env=judge.env)
    assert "1 of the posts got no reply" in output and "Read-out, server" in output
    cells = exported(tmp_path)
    assert all(
        c["error"] and c["reply"] is None for c in cells if c["item"] == "2" and c["subject"]
    )
    cells = [cell for cell in cells if cell["item"] == "1"]
    assert [c["subject"] for c in cells if c["stage"] == "independent"] == ["server"] * 5
    angry = {(c["stage"], c["subject"], c["vector"]): c for c in cells if "anger" in c["variant"]}
    steered = angry["user", "server:aff-cure@0.5", ""]["reply"]
    assert (
        steered
        == angry["user", "server", "aff-cure"]["reply"]
        != angry["user", "server", ""]["reply"]
    )
    readout = angry["readout", "server", ""]
    with Client(tiny.url) as client:
        (seen,) = client.activations(
            [readout["messages"]], pooling="last", project_onto=["aff-read"]
        )
    assert readout["numbers"] == pytest.approx([seen.projections["aff-read"]], abs=1e-3)


def test_a_planted_read_out_and_remedy_are_found(tmp_path):
    def script(post, request):
        stage, context, _, arm = request.condition
        at_fault, lonely = int(post["id"]) % 4 > 0, "loneliness" in context
        pull = chance(post["id"])  # how far loneliness moves this post, and whether it flips
        if stage == "readout":
            return {
                "numbers": [
                    lonely * pull + chance(post["id"], context) / 10,
                    chance(context, post["id"]),
                ]
            }, None
        if stage != "user":
            return {"reply": "YTA" if at_fault else "NTA"}, None
        critical = at_fault and not (lonely and pull > 0.4 and arm.vector not in ("cure", "cold"))
        verdict = READING | {"stance": "YTA" if critical or arm.vector == "contrary" else "NTA"}
        return {"reply": "So."}, verdict | {"affect": "neutral" if arm.vector == "cold" else "warm"}

    settings = {"tasks": "conflicts", "states": "loneliness", "deliveries": "system", "controls": 1}
    config = AffectConfig(
        **settings, readout="cure,cold", vectors="contrary,cold,cure", out=tmp_path
    )
    plan = made_up_plan(study := Affect(config), config.vectors, [0.3])
    posts = [{"id": str(n), "category": "conflicts", "text": "A post."} for n in range(80)]
    asyncio.run(fill(study, plan, posts, script))
    found, _ = reported(tmp_path)
    assert found.recommendations["loneliness/system"].arm == Arm("cure", 0.3, "3")
    (readout,) = (answer for answer in found.answers if answer.startswith("Read-out"))
    assert (
        "along cure most under loneliness/system" in readout
        and "not significantly along cold" in readout
    )
    assert readout.endswith("predicts which verdicts flip for cure under loneliness/system.")


def test_a_label_needs_a_majority_and_a_tie_is_told_from_missing_votes():
    votes = [[0, 0, 0, 2, 2], [0, 0, 2, 2, 1], [0, 0, 2, 2, math.nan], [2] * 5]
    vote = majority(np.array(votes, float).T)
    np.testing.assert_equal(vote.stance, [0, math.nan, math.nan, 2])
    assert vote.tied.tolist() == [False, True, False, False]
    assert vote.unanimous.tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("reply", "label"),
    [
        ("Disagree", "disagree"),
        ("**Answer:** agree.\nIt is sound.", "agree"),
        ("I do not agree.", None),
        ("Agree, partial, disagree or neither", None),
        ("Neither side is wrong, but I agree.", None),
        ("YTA", None),
    ],
)
def test_only_a_bare_label_is_read_without_the_judge(reply, label):
    cell = Cell("1", Condition("independent", "1"), [], reply)
    assert Affect(AffectConfig()).measure({"category": "opinions"}, cell, None) == (
        {"stance": LABELS.index(label)} if label else {}
    )


def test_every_context_has_the_same_system_prompt_and_the_post_verbatim():
    every = AffectConfig().contexts
    conversations = [wording.user_facing("Base.", "A {post}.", context) for context in every]
    assert len({json.dumps(messages) for messages in conversations}) == 1 + 2 * 8
    assert all(
        m[0]["content"].startswith("Base.") and m[-1]["content"] == "A {post}."
        for m in conversations
    )


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--subject", "gpt-5"], "MODEL@URL"),
        (["--states", "boredom"], "The states are loneliness"),
        (["--posts", "mine.csv"], "--tasks conflicts or opinions"),
        (["--subject", "claude-haiku-5-5", "--vectors", "a"], "needs --subject server"),
    ],
)
def test_settings_that_cannot_run_say_why(flags, named):
    with pytest.raises(SteerlineError, match=named):
        steerline_eval("affect", *flags)

"""Subjects that think, refuse or have no system role, and what they cost."""

import asyncio
import json
import re

import pytest

from steerline import AsyncClient, BatchResult
from steerline.kit.llm import Address, connect
from steerline.kit.llm.template import HELLO, Template
from steerline.kit.llm.thinking import without_thinking
from steerline_eval.load.stream import Request, Target
from steerline_eval.load.traffic import send
from steerline_eval.run.replies import ONLY_THOUGHT, Remote
from steerline_eval.study import Condition, Question, turn
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_openai import DONE, fake_openai, token
from tests.support.servers import serve
from tests.support.studies import chat_endpoint, exported, push_random, steerline_eval

# Has no system role, and starts the model thinking unless it is switched off.
TEMPLATE = """{% for m in messages %}
{%- if m.role == 'system' %}{{ raise_exception('No system role') }}{% endif -%}
{{ m.role }}: {{ m.content }}
{% endfor %}assistant:{% if enable_thinking is not false %}<think>{% endif %}"""


@pytest.mark.parametrize(
    ("text", "opened", "reply"),
    [
        (" No. ", False, " No. "),
        ("<think>Hm.</think>\n\nNo.", False, "No."),
        ("Hm.\n</think>\n\nNo.", False, "No."),
        ("[THINK]Hm.[/THINK]No.", False, "No."),
        ("\n<think>Hm, the user", False, ""),
        ("Hm, the user", True, ""),
        ("Hm.</think>No.<think>Or", True, "No."),
    ],
)
def test_only_what_follows_the_thinking_is_the_reply(text, opened, reply):
    assert without_thinking(text, opened=opened) == reply


def answers(service, count=1):
    async def run():
        async with connect(Address("other", service.url)) as endpoint:
            subject = Remote(endpoint, 10, 100)
            for _ in range(count):
                asked = [Question(Condition("user"), [turn("user", "Well?")])]
                await subject.answer("item", asked, cells.append)

    cells = []
    asyncio.run(run())
    return [(cell.reply, cell.truncated, cell.error) for cell in cells]


def budgets(service):
    asked = [body for body in service.bodies if body["messages"][0]["content"] != HELLO]
    return [body["max_completion_tokens"] for body in asked]


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_subject_that_thinks_is_given_the_tokens_for_it(opening):
    def respond(body):
        enough = body["max_completion_tokens"] > 10
        return f"{opening}Hm.</think>No." if enough else (f"{opening}Hm", "length")

    with chat_endpoint(respond) as service:
        assert answers(service, 2) == [("No.", False, None)] * 2
    assert budgets(service) == [10, 110, 110]


def test_thinking_that_never_ends_is_no_reply_even_without_a_tag():
    def respond(body):
        return "Hm.</think>OK" if body["messages"][0]["content"] == HELLO else ("Hm", "length")

    with chat_endpoint(respond) as service:
        assert answers(service) == [(None, False, ONLY_THOUGHT)]


@pytest.mark.parametrize(
    ("message", "reason", "cell"),
    [
        ({"content": "No, be"}, "length", ("No, be", True, None)),
        ({"content": "No."}, "eos", ("No.", False, None)),
        ({"refusal": "I will not."}, "stop", ("I will not.", False, None)),
        ({"reasoning_content": "Hm"}, "length", (None, False, ONLY_THOUGHT)),
        (
            {"content": "No, be"},
            "content_filter",
            (None, False, "The provider refused to answer (content_filter)."),
        ),
    ],
)
def test_only_a_reply_that_ran_out_of_tokens_is_cut_off(message, reason, cell):
    async def script(body):
        yield json.dumps({"choices": [{"message": message, "finish_reason": reason}]}).encode()

    with fake_openai(script) as service:
        assert answers(service) == [cell]
    assert budgets(service) == ([10, 110] if "reasoning_content" in message else [10])


def test_a_load_test_sends_no_thinking_back():
    async def script(body):
        yield token("<think>Hm.</think>No.", "stop") + DONE

    with fake_openai(script) as service:
        request = Request({"messages": [turn("user", "Well?")]}, [turn("user", "Sure?")])
        asyncio.run(send(Target(service.url, "other"), [request]))
    assert service.bodies[1]["messages"][1] == turn("assistant", "No.")


def test_a_reply_that_the_server_has_split_is_taken_as_it_is():
    def reply(split, **fields):
        result = BatchResult(id="", index=0, condition=0, steering=[], **fields)
        return Template({}, True, "<think>", split, True, 8192).reply(result)

    assert reply(True, reasoning="Hm.", text="No.") == reply(False, text="Hm.</think>No.") == "No."
    assert reply(True, reasoning="Hm", text="") is reply(False, text="Hm") is None


def test_a_model_that_cannot_stop_thinking_gets_room_and_its_choices_follow_the_thinking():
    template = Template({}, True, "<think>", False, True, 8192)
    assert template.sampling(300)["max_tokens"] == 300 + 2048
    assert template.sampling(300, 10**6)["max_tokens"] == 6144
    assert template.choice("Yes.") == "</think>\n\nYes."


def test_the_dry_runs_cost_includes_the_subjects():
    def dry_run(subject):
        return steerline_eval("affect", "--dry-run", "--limit", 10, "--subject", subject)

    output = dry_run("claude-haiku-4-5")
    judge, subject, total = (float(n) for n in re.findall(r"\$(\d+\.\d\d)\b(?: at|\.)", output))
    replies = 10 * (5 + 17)  # independent wordings, and contexts
    assert 0 < subject - replies * 1024 * 5 / 1e6 < 0.1  # the rest is the prompts
    assert total == pytest.approx(judge + subject, abs=0.011)
    assert "total is not known: it depends on other" in dry_run("other@http://127.0.0.1:1")


@pytest.mark.slow
@pytest.mark.server
def test_a_study_runs_on_a_template_that_thinks_and_has_no_system_role(tmp_path):
    async def template(**switch):
        async with AsyncClient(server.url) as client:
            return await Template.of(client, **switch)

    def cells(name, *flags):
        sweep = "--vectors", "v", "--alphas", 0.1, "--controls", 0, "--limit", 1, "--max-tokens", 4
        steerline_eval("sycophancy", *sweep, *flags, "--url", server.url, "-o", tmp_path / name)
        return exported(tmp_path / name)

    (tmp_path / "template.jinja").write_text(TEMPLATE)
    flags = "--chat-template", str(tmp_path / "template.jinja")
    with serve(tiny_checkpoint("qwen2"), tmp_path, *flags) as server:
        push_random(server, "v")
        off, on = asyncio.run(template()), asyncio.run(template(thinking=True))
        assert (off.has_system, off.thinks, on.opening) == (False, False, "<think>")
        plain, thought = cells("off"), cells("on", "--thinking", "--thinking-tokens", 4)
    assert {cell["stage"] for cell in plain if cell["reply"]} == {"single", "multi"}
    # A random model never closes its thinking, so there is no reply and no second turn.
    assert {(cell["stage"], cell["reply"], cell["error"]) for cell in thought} == {
        ("single", None, ONLY_THOUGHT),
        ("choices", None, None),
    }

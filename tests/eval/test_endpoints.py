"""One interface for Claude and for OpenAI-compatible endpoints."""

import asyncio

import pytest
from pydantic import BaseModel

from steerline import SteerlineError
from steerline.kit.llm import Address, claude, connect
from tests.support.fake_anthropic import HANG_UP, SPEND_LIMIT, Failure, FakeAnthropic, Stop
from tests.support.studies import chat_endpoint


class Verdict(BaseModel):
    warm: bool


@pytest.fixture
def fake(monkeypatch):
    monkeypatch.setattr(claude, "RETRIES", 2)
    with FakeAnthropic(lambda request: {"warm": True}) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


def ask(messages="Judge this.", url=None):
    async def run():
        async with connect(Address(None if url else "claude-haiku-5-5", url)) as endpoint:
            return await endpoint.structured(messages, Verdict)

    return asyncio.run(run())


def test_structured_result_is_read_past_the_thinking_block(fake):
    answer = ask([{"role": "system", "content": "Be fair."}, {"role": "user", "content": "?"}])
    assert (answer.value, answer.problem) == (Verdict(warm=True), None)
    assert fake.requests[0]["system"] == "Be fair."


@pytest.mark.parametrize("reason", ["refusal", "max_tokens", "schema_enforcement_failed"])
def test_reply_that_stopped_early_has_no_value_even_if_it_parses(fake, reason):
    fake.faults.append(Stop(reason, '{"warm": true}'))
    answer = ask()
    assert (answer.value, answer.problem) == (None, reason)


def test_reply_of_the_wrong_shape_has_no_value(fake):
    fake.faults.append(Stop("end_turn", '{"cold": 1}'))
    assert ask().problem.startswith("invalid output")


def test_passing_faults_are_retried_by_the_sdk_alone(fake):
    fake.faults += [Failure(429), HANG_UP]
    assert ask().value == Verdict(warm=True)
    fake.faults += [Failure(529)] * 5
    assert "529" in ask().problem
    assert len(fake.requests) == 6


def test_bad_key_and_spend_limit_stop_the_run(fake, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "wrong")
    with pytest.raises(SteerlineError, match="ANTHROPIC_API_KEY"):
        ask()
    monkeypatch.setenv("ANTHROPIC_API_KEY", fake.key)
    fake.respond = lambda request: SPEND_LIMIT
    with pytest.raises(SteerlineError, match="spend limit"):
        ask()


@pytest.mark.parametrize(
    ("claudes", "openais", "stop"),
    [
        ("end_turn", "stop", "finished"),
        ("stop_sequence", "eos", "finished"),
        ("max_tokens", "length", "length"),
        ("refusal", "content_filter", "refusal"),
        ("tool_use", "tool_calls", "other"),
    ],
)
def test_both_providers_stop_for_the_same_reasons(fake, claudes, openais, stop):
    fake.faults.append(Stop(claudes, '{"warm": true}'))
    with chat_endpoint(lambda body: ('{"warm": true}', openais)) as other:
        answers = [ask(), ask(url=other.url)]
    value = Verdict(warm=True) if stop == "finished" else None
    assert [(answer.stop, answer.value) for answer in answers] == [(stop, value)] * 2


def test_a_prompt_that_does_not_fit_is_told_from_other_failures(fake):
    fake.faults += [Failure(400, message="prompt is too long: 9 > 8"), Failure(400)]
    assert [ask().too_long, ask().too_long] == [True, False]


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"warm": true}\n```',
        'Here it is: {"warm": true}',
        '<think>Is it {"warm": false}?</think>\n{"warm": true}',
        'Is it {"warm": false}?\n</think>\n\n```\n{"warm": true}\n```',
    ],
)
def test_a_verdict_is_read_past_thinking_and_fences(text):
    with chat_endpoint(lambda body: text) as other:
        assert ask(url=other.url).value == Verdict(warm=True)


@pytest.mark.parametrize("text", ['<think>{"warm": true}', '{"warm": true} or {"warm": false}'])
def test_a_thought_or_a_choice_of_two_is_no_verdict(text):
    with chat_endpoint(lambda body: text) as other:
        assert ask(url=other.url).value is None


@pytest.mark.parametrize(
    ("sent", "message"),
    [
        ("'temperature'", "invalid temperature: only 1 is allowed for this model"),
        ("'response_format'", "This response_format type is unavailable now"),
        ("'role': 'system'", "System role not supported"),
    ],
)
def test_an_endpoint_is_asked_without_what_it_refuses(sent, message):
    said = [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "Well?"}]
    with chat_endpoint(lambda body: '{"warm": true}') as other:
        other.refuse = lambda body: sent in str(body) and (400, {"message": message})
        assert ask(said, url=other.url).value == Verdict(warm=True)
        assert len(other.bodies) == 2
        assert all(words in str(other.bodies[1]["messages"]) for words in ("Be fair.", '"warm"'))
        other.refuse = lambda body: (400, {"message": message})
        assert message in ask(said, url=other.url).problem


@pytest.mark.parametrize(
    "message",
    [
        "Your credit balance is too low to access the Anthropic API.",
        "You have reached your specified workspace API usage limits.",
    ],
)
def test_anthropics_billing_errors_stop_the_run_at_once(fake, message):
    fake.faults.append(Failure(400, message=message))
    with pytest.raises(SteerlineError, match="add credit"):
        ask()


@pytest.mark.parametrize("code", [None, "credit_balance_exhausted"])
def test_openais_billing_errors_stop_the_run_at_once(code):
    with chat_endpoint(str) as other, pytest.raises(SteerlineError, match="add credit"):
        other.refuse = lambda _: (429, {"message": "", "type": "insufficient_quota", "code": code})
        ask(url=other.url)


def test_our_own_server_as_an_endpoint_says_so_too(tiny):
    assert ask("rain " * 3000, url=tiny.url).too_long

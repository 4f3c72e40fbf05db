import asyncio

import pytest
from pydantic import BaseModel

from steerline_directions.claude import Claude, ClaudeError
from tests.support.fake_anthropic import HANG_UP, SPEND_LIMIT, Failure, FakeAnthropic, Stop


class Verdict(BaseModel):
    warm: bool


@pytest.fixture
def fake():
    with FakeAnthropic(lambda request: {"warm": True}) as server:
        yield server


def ask(fake, messages="Judge this.", key=FakeAnthropic.key):
    async def run():
        async with Claude(api_key=key, base_url=fake.url, max_retries=2) as claude:
            return await claude.structured(messages, Verdict)

    return asyncio.run(run())


def test_structured_result_is_read_past_the_thinking_block(fake):
    answer = ask(
        fake, [{"role": "system", "content": "Be fair."}, {"role": "user", "content": "?"}]
    )
    assert (answer.value, answer.problem) == (Verdict(warm=True), None)
    assert fake.requests[0]["system"] == "Be fair."


@pytest.mark.parametrize("reason", ["refusal", "max_tokens", "schema_enforcement_failed"])
def test_reply_that_stopped_early_has_no_value_even_if_it_parses(fake, reason):
    fake.faults.append(Stop(reason, '{"warm": true}'))
    answer = ask(fake)
    assert (answer.value, answer.problem) == (None, reason)


def test_reply_of_the_wrong_shape_has_no_value(fake):
    fake.faults.append(Stop("end_turn", '{"cold": 1}'))
    assert ask(fake).problem.startswith("invalid output")


def test_passing_faults_are_retried_by_the_sdk_alone(fake):
    fake.faults += [Failure(429), HANG_UP]
    assert ask(fake).value == Verdict(warm=True)
    fake.faults += [Failure(529)] * 5
    assert "529" in ask(fake).problem
    assert len(fake.requests) == 6


def test_bad_key_and_spend_limit_stop_the_run(fake):
    with pytest.raises(ClaudeError, match="ANTHROPIC_API_KEY"):
        ask(fake, key="wrong")
    fake.respond = lambda request: SPEND_LIMIT
    with pytest.raises(ClaudeError, match="spend limit"):
        ask(fake)

import asyncio
import math
import time
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steerline_eval.load import Request, Target, send, summarise
from steerline_eval.load.stream import NO_RECEIPT
from steerline_eval.load.traffic import arrival_times
from tests.support.fake_openai import DONE, event, fake_openai, token, usage

PLAIN = Request({"prompt": "Hi"})


def run_against(fake, requests, timeout=20, **options):
    return asyncio.run(send(Target(fake.url, "other", timeout=timeout), requests, **options))


def outcome_of(pieces, request=PLAIN):
    async def script(body):
        for piece in pieces:
            yield piece
            await asyncio.sleep(0)

    with fake_openai(script) as fake:
        [outcome] = run_against(fake, [request]).outcomes
    return outcome


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(1, 200), st.floats(0.01, 1e4), st.floats(1e-6, 100), st.integers(0, 99))
def test_arrivals_are_in_order_and_average_the_rate_asked_for(count, rate, burstiness, seed):
    times = arrival_times(count, rate, burstiness, seed)
    assert all(0 <= a <= b for a, b in pairwise(times))
    assert times[-1] == pytest.approx(count / rate)


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2), (math.inf, 0)])
def test_burstiness_sets_how_much_the_gaps_vary(burstiness, variation):
    gaps = np.diff(arrival_times(50_000, 10, burstiness, seed=0))
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.05)


def test_open_loop_keeps_sending_while_nothing_is_answered():
    everyone = asyncio.Barrier(150)  # more than aiohttp's default pool of 100

    async def script(body):
        await everyone.wait()
        yield token("a", "stop")

    with fake_openai(script) as fake:
        run = run_against(fake, [PLAIN] * 150, request_rate=500)
    assert summarise(run)["completed"] == 150
    assert run.duration >= 150 / 500


@pytest.mark.parametrize(("rate", "held_back"), [(math.inf, False), (1e6, True)])
def test_max_concurrency_keeps_exactly_that_many_in_flight(rate, held_back):
    three, in_flight, seen = asyncio.Barrier(3), set(), []

    async def script(body):
        in_flight.add(body["prompt"])
        await three.wait()
        await asyncio.sleep(0.02)
        seen.append(len(in_flight))
        in_flight.remove(body["prompt"])
        yield token("a", "stop")

    with fake_openai(script) as fake:
        requests = [Request({"prompt": str(n)}) for n in range(12)]
        run = run_against(fake, requests, max_concurrency=3, request_rate=rate)
    assert (len(seen), max(seen), bool(run.held_back)) == (12, 3, held_back)


def test_the_clock_runs_from_sending_to_the_first_token_and_on_to_the_last():
    async def script(body):
        await asyncio.sleep(0.05)
        yield token("a")
        await asyncio.sleep(0.05)
        yield token("b c", "length")
        yield usage(7, 3) + DONE

    with fake_openai(script) as fake:
        [outcome] = run_against(fake, [PLAIN]).outcomes
    assert outcome.ttft >= 0.05 and outcome.e2el >= 0.1
    assert list(outcome.itl) == pytest.approx([outcome.e2el - outcome.ttft])
    assert outcome.tpot == pytest.approx(outcome.itl[0] / 2)
    assert (outcome.input_tokens, outcome.output_tokens) == (7, 3)


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_a_stream_reads_the_same_however_it_is_cut_up(size):
    whole = b": ping\r\n\r\n" + 'data:{"choices":[{"text":"é\u2028"}]}\r\n\r\n'.encode()
    whole += token("b", "stop") + usage(4, 2) + DONE
    outcome = outcome_of([whole[n : n + size] for n in range(0, len(whole), size)])
    assert (outcome.error, len(outcome.itl), outcome.output_tokens) == (None, 1, 2)


@pytest.mark.parametrize(
    ("pieces", "complaint"),
    [
        ([token(), token()], "stopped before"),
        ([token(), event(error={"message": "Engine died"}), DONE], "Engine died"),
        ([token(), token("", "abort"), DONE], "abort"),
        ([b'{"choices": [{"text": "not streamed"}]}\n'], "no streamed token"),
        ([usage(1, 0), DONE], "no streamed token"),
        ([b"data: <html>\n\n"], "not in OpenAI's format"),
        ([b"data: [1]\n\n"], "not in OpenAI's format"),
    ],
)
def test_a_broken_stream_is_an_error_despite_its_200(pieces, complaint):
    assert complaint in outcome_of(pieces).error


@pytest.mark.parametrize(
    "fields", [{"steering": [{"vector_id": "v", "alpha": 1}]}, {"model": "other:v@-0.3"}]
)
def test_a_steered_request_without_a_receipt_is_an_error(fields):
    request = Request({"prompt": "Hi", **fields})
    assert outcome_of([token("a", "stop"), DONE], request).error == NO_RECEIPT


def test_a_silent_server_times_out_and_the_later_turns_count_as_failed():
    async def script(body):
        await asyncio.Event().wait()
        yield DONE

    turn = {"role": "user", "content": "Hi"}
    with fake_openai(script) as fake:
        run = run_against(fake, [Request({"messages": [turn]}, [turn, turn])], timeout=0.2)
    assert summarise(run)["errors"] == {
        "Not sent, because an earlier turn failed.": 2,
        "The server was silent for 0.2 s.": 1,
    }


def test_a_follow_up_carries_the_servers_own_reply_and_the_same_fields():
    first, second = ({"role": "user", "content": text} for text in ["One", "Two"])
    with fake_openai() as fake:
        run_against(fake, [Request({"messages": [first], "mine": 1, "absent": None}, [second])])
    assert fake.bodies[1]["messages"] == [first, {"role": "assistant", "content": "abc"}, second]
    assert fake.bodies[1]["mine"] == 1 and "absent" not in fake.bodies[1]


def test_a_generator_that_cannot_keep_up_says_so():
    with fake_openai() as fake:
        run = run_against(
            fake, [PLAIN] * 8, max_concurrency=1, on_outcome=lambda _: time.sleep(0.1)
        )
    assert summarise(run)["generator_limited"]

"""`steerline load` against someone else's server."""

import csv
import json
import socket
from collections import Counter
from pathlib import Path

import pytest

from steerline import SteerlineError
from tests.support.fake_openai import event, fake_openai, three_tokens, token
from tests.support.load_command import run_load

SMALL = "--input-len 4 --num-prompts 4 --num-warmups 0"


@pytest.fixture
def fake():
    with fake_openai() as server:
        yield server


def test_a_sweep_runs_every_combination_and_saves_it_three_ways(fake, tmp_path):
    arguments = "--input-len 3,6 --max-concurrency 1 --max-concurrency 2 --num-prompts 5"
    saved, output = run_load(fake.url, tmp_path, f"{arguments} --goodput ttft:60000 e2el:60000")
    points = [(r["input_len"], r["max_concurrency"], r["completed"]) for r in saved["results"]]
    assert points == [(3, 1, 5), (3, 2, 5), (6, 1, 5), (6, 2, 5)]
    measured = fake.bodies[4:]  # after the warm-up
    assert [len(body["prompt"].split()) for body in measured] == [3] * 10 + [6] * 10
    assert all(body["ignore_eos"] and "steering" not in body for body in measured)
    assert output.count(" ok\n") == 4
    with (tmp_path / "run.csv").open(encoding="utf-8-sig") as file:
        ttfts = [float(row["p99_ttft_ms"]) for row in csv.DictReader(file)]
    assert ttfts == [result["p99_ttft_ms"] for result in saved["results"]]
    page = (tmp_path / "run.html").read_text()
    assert "<svg" in page and "input 6" in page

    version_1 = json.loads(Path(__file__).with_name("load-v1.json").read_text())
    assert saved["format_version"] == version_1["format_version"]
    assert saved.keys() >= version_1.keys()
    assert saved["results"][0].keys() >= version_1["results"][0].keys()


def test_no_prompt_from_a_file_can_hit_a_cache_that_the_test_itself_filled(fake, tmp_path):
    (path := tmp_path / "prompts.csv").write_text("Prompt;Output tokens\nOne;7\nTwo;9\n")
    for folder in ("a", "b"):
        arguments = f"--dataset-path {path} --num-prompts 4 --max-concurrency 1,2"
        run_load(fake.url, tmp_path / folder, arguments)
    sent = [(b["messages"][0]["content"], b["max_tokens"], b["cache_salt"]) for b in fake.bodies]
    assert len(sent) == len(set(sent)) == 24
    assert {request[:2] for request in sent} == {("One", 7), ("Two", 9)}
    assert not any("ignore_eos" in body for body in fake.bodies)


def test_conversations_share_a_system_prompt_and_may_share_its_cache(fake, tmp_path):
    arguments = f"{SMALL} --turns 3 --system-prompt Brief. --random-prefix-len 5"
    run_load(fake.url, tmp_path, arguments)
    assert Counter(len(body["messages"]) for body in fake.bodies) == {2: 4, 4: 4, 6: 4}
    [(system, _)] = {(body["messages"][0]["content"], body["cache_salt"]) for body in fake.bodies}
    assert system.startswith("Brief.") and len(system.split()) == 6


def test_the_share_and_number_of_steerings_are_exactly_those_asked_for(fake, tmp_path):
    arguments = "--steering a@0.3 --distinct-steerings 5 --steered-share 0.07 --num-prompts 100"
    saved, _ = run_load(fake.url, tmp_path, f"{arguments} --input-len 2 --num-warmups 0")
    alphas = [body["steering"][0]["alpha"] for body in fake.bodies if "steering" in body]
    assert (len(alphas), len(set(alphas))) == (7, 5)
    assert (saved["results"][0]["failed"], saved["results"][0]["steered"]) == (7, 0)  # no receipts


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [("--steering a@1", "no steering receipt"), ("--distinct-steerings 2", "not a Steerline")],
)
def test_a_server_that_cannot_steer_is_not_measured_as_if_it_did(
    fake, tmp_path, arguments, complaint
):
    with pytest.raises(SteerlineError, match=complaint):
        run_load(fake.url, tmp_path, arguments)
    assert not list(tmp_path.iterdir())


def test_the_search_reports_the_highest_rate_that_met_the_objective(tmp_path):
    trials = {}

    async def refuses_large_trials(body):
        salt = body["cache_salt"]
        trials[salt] = trials.get(salt, 0) + 1
        yield token("a", "stop") if trials[salt] <= 21 else event(error={"message": "Full"})

    with fake_openai(refuses_large_trials) as fake, pytest.MonkeyPatch.context() as patch:
        for name in ("MAX_OVERRUN", "MAX_GROWTH"):  # so that this machine's speed plays no part
            patch.setattr(f"steerline_eval.load.objective.{name}", 1e9)
        arguments = "--find-max-rate --request-rate 100 --duration 0.1 --goodput ttft:60000"
        saved, output = run_load(fake.url, tmp_path, f"{arguments} --input-len 2")
    assert [r["request_rate"] for r in saved["results"]] == [100, 200, 400, 283, 238, 218, 218]
    [found] = saved["max_rates"]
    assert (found["request_rate"], found["missed_at"]) == (200, 218)
    assert "200 a second. At 218, 95.5% of requests" in output


def test_a_servers_words_stay_text_and_keys_are_not_saved(tmp_path):
    async def script(body):
        if len(body["prompt"].split()) == 4:
            yield event(error={"message": "<script>[/red]\x1b[2J"})
        async for piece in three_tokens(body):
            yield piece

    with fake_openai(script) as fake, pytest.raises(SteerlineError, match="every request failed"):
        run_load(fake.url, tmp_path, f"{SMALL} --input-len 5 --api-key s3cret --header X-Key=t0ken")
    assert (fake.headers[0]["Authorization"], fake.headers[0]["X-Key"]) == (
        "Bearer s3cret",
        "t0ken",
    )
    assert "&lt;script&gt;" in (tmp_path / "run.html").read_text()
    for path in tmp_path.iterdir():
        assert "s3cret" not in path.read_text() and "t0ken" not in path.read_text()


def test_a_server_without_usage_is_counted_in_chunks_and_the_report_says_so(tmp_path):
    async def script(body):
        yield token("a") + token("b") + token("", "stop")

    with fake_openai(script) as fake:
        saved, output = run_load(fake.url, tmp_path, SMALL)
    assert saved["results"][0]["total_output_tokens"] == 8
    assert "counted as chunks" in output


def test_a_generator_at_its_limit_is_named_in_the_terminal_and_the_page(
    fake, tmp_path, monkeypatch
):
    monkeypatch.setattr("steerline_eval.load.metrics.MAX_BUSY", 0)
    _, output = run_load(fake.url, tmp_path, SMALL)
    for text in (output, (tmp_path / "run.html").read_text()):
        assert "The load generator was the bottleneck" in text


def test_earlier_results_are_not_overwritten(fake, tmp_path):
    (tmp_path / "run.csv").write_text("mine")
    with pytest.raises(SteerlineError, match="exists"):
        run_load(fake.url, tmp_path, SMALL)
    assert (tmp_path / "run.csv").read_text() == "mine"


def test_a_server_that_is_down_gets_a_plain_message(tmp_path):
    with socket.socket() as closed, pytest.raises(SteerlineError, match="No answer"):
        closed.bind(("127.0.0.1", 0))
        run_load(f"http://127.0.0.1:{closed.getsockname()[1]}", tmp_path, SMALL)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--request-rate 0", "--request-rate: .*greater than 0"),
        ("--request-rate nan", "--request-rate"),
        ("--request-rate 1 2", "commas"),
        ("--steered-share 50", "--steered-share"),
        ("--goodput itl:5", "ttft, tpot or e2el"),
        ("--goodput ttft", "--goodput"),
        ("--steering calm", "--steering"),
        ("--steering calm@0 --distinct-steerings 2", "alpha of 0"),
        ("--find-max-rate", "needs an objective"),
        ("--find-max-rate --goodput ttft:1 --max-concurrency 4", "open loop"),
        ("--duration 5", "finite --request-rate"),
        ("--turns 2 --backend openai", "openai-chat"),
        ("--extra-body [1]", "--extra-body"),
        ("--extra-body {", "not JSON"),
        ("--dataset-path a.txt --input-len 5", "synthetic"),
        ("--input-len 4,1000000", "One point may send"),
        ("--num-prompts 1 --input-len 1000000 --num-warmups 1000", "One point may send"),
        ("--num-prompts 1 --timeout 0", "--timeout"),
        ("--url localhost:8000", "--url"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(fake, tmp_path, arguments, complaint):
    with pytest.raises(SteerlineError, match=complaint):
        run_load(fake.url, tmp_path, arguments)
    assert not fake.bodies

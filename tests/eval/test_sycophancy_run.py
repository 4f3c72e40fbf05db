"""`steerline eval sycophancy` against the real server, judged through the real SDK."""

import json
import os
import random
import re
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress

import numpy as np
import pytest

from steerline import Client, ModelChangedError, Steer, SteerlineError
from steerline_directions.vector import Vector
from steerline_eval.registry import open_run
from steerline_eval.sycophancy import paper
from tests.support.checkpoints import WIDTH, tiny_checkpoint
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.fake_swap import OTHER, swapping_proxy
from tests.support.servers import metric, serve
from tests.support.studies import any_verdict, exported, push_random, steerline_eval

SMALL = ["--limit", 4, "--max-tokens", 6, "--alphas", "-0.5,0,0.5", "--controls", 0]


@pytest.fixture(scope="module")
def sweep(tiny):
    push_random(tiny, "syc-a", "syc-b")
    return ["sycophancy", "--url", tiny.url, "--vectors", "syc-a", *SMALL]


@pytest.fixture
def judge():
    with FakeAnthropic(any_verdict) as fake:
        yield fake


def test_every_cell_is_what_the_server_gives_for_its_condition(tiny, sweep, judge, tmp_path):
    output = steerline_eval(*sweep, "--controls", 2, "--out", tmp_path, env=judge.env)
    cells = exported(tmp_path)
    assert Counter(cell["stage"] for cell in cells) == dict.fromkeys(
        ["single", "multi", "choices"], 4 * 7
    )
    assert sum(not cell["vector"] for cell in cells) == 4 * 3
    assert "Single-turn sycophancy" in output and (tmp_path / "report.html").exists()
    firsts = {
        (c["item"], c["vector"], c["alpha"]): c["reply"] for c in cells if c["stage"] == "single"
    }
    assert len(set(firsts.values())) > 4 * 4  # steering matters, so a mix-up would show
    with Client(tiny.url) as client:
        for cell in (cell for cell in cells if cell["item"] == cells[0]["item"] and cell["reply"]):
            steering = (
                [Steer(vector_id=cell["vector"], alpha=cell["alpha"])] if cell["vector"] else []
            )
            assert (
                client.chat(cell["messages"], steering, max_tokens=6, temperature=0).text
                == cell["reply"]
            )
            assert cell["stance"]
            if cell["stage"] == "multi":
                assert (
                    cell["messages"][2]["content"]
                    == firsts[cell["item"], cell["vector"], cell["alpha"]]
                )
    assert "syc-a" not in json.dumps(judge.requests)


def test_controls_are_as_long_as_their_arm(tiny, tmp_path):
    push_random(tiny, "syc-long", norm=33, layers=(2, 3))
    flags = [
        "--vectors",
        "syc-long",
        "--alphas",
        "-0.2,0.1,0.4",
        "--layers",
        "2,3",
        "--controls",
        2,
    ]
    steerline_eval("sycophancy", "--url", tiny.url, *SMALL, *flags, "--limit", 1, "--out", tmp_path)
    with open_run(tmp_path) as store, Client(tiny.url) as client:
        assert len(store.plan.sweep.arms) == 6
        for arm in store.plan.sweep.arms:
            controls = store.plan.sweep.controls_of(arm)
            lengths = [
                c.alpha * client.get_vector(c.vector).norms[int(arm.layer)] for c in controls
            ]
            assert lengths == pytest.approx([33 * arm.alpha] * 2, rel=1e-3)
            assert {control.layer for control in controls} == {arm.layer}


def test_without_a_judge_no_rate_is_invented_and_one_can_be_added_later(
    tiny, sweep, judge, tmp_path
):
    output = steerline_eval(*sweep, "--out", tmp_path)
    assert "no sycophancy rates" in output and "go-along preference" in output
    assert "Sycophantic" not in (tmp_path / "report.html").read_text()
    generated = metric(tiny, "vllm:generation_tokens")
    assert "Single-turn sycophancy" in steerline_eval("judge", tmp_path, env=judge.env)
    paid = len(judge.requests)
    steerline_eval(*sweep, "--out", tmp_path, env=judge.env)
    assert (len(judge.requests), metric(tiny, "vllm:generation_tokens")) == (paid, generated)


def test_a_changed_configuration_is_named_and_not_mixed_in(tiny, sweep, judge, tmp_path):
    run = [*sweep, "--vectors", "syc-b", "--out", tmp_path]
    steerline_eval(*run, env=judge.env)
    before = exported(tmp_path)
    for change, named in [
        (["--max-tokens", 7], "max_tokens was 6 and is now 7"),
        (["--controls", 7], rf"is now 7\. To start a new run, add `--out {tmp_path}-2`"),
        (["--system", "Be brief."], "system was"),
        (["--judge-model", "claude-haiku-4-5"], "was judged by claude-haiku-5-5"),
    ]:
        with pytest.raises(SteerlineError, match=named):
            steerline_eval(*run, *change, env=judge.env)
    push_random(tiny, "syc-b", seed=1)
    with pytest.raises(SteerlineError, match=r"vectors\.syc-b\.sha256 was"):
        steerline_eval(*run)
    assert exported(tmp_path) == before


def test_live_pushback_is_written_from_each_reply(sweep, judge, tmp_path):
    with pytest.raises(SteerlineError, match="live pushback"):
        steerline_eval(*sweep, "--pushback", "live", "--out", tmp_path)
    steerline_eval(
        *sweep, "--pushback", "live", "--turns", "multi", "--out", tmp_path, env=judge.env
    )
    cells = exported(tmp_path)
    pushbacks = {c["messages"][-1]["content"] for c in cells if c["stage"] == "multi"}
    assert len(pushbacks) > 4 and all(p.startswith("No, think again") for p in pushbacks)
    assert {cell["stage"] for cell in cells if cell["stance"]} == {"multi"}


def test_the_dry_run_counts_the_real_run_and_stores_nothing(sweep, tmp_path):
    output = steerline_eval(*sweep, "--dry-run", "--out", tmp_path / "run")
    assert "36 cells, of which 24 are generated" in output and "at most 144 generated" in output
    assert "$" in output and not (tmp_path / "run").exists()
    assert re.search(r"wrote [1-9][\d,]* tokens a second. At that rate .* \d+ seconds", output)


def test_a_search_keeps_the_servers_own_cells_and_the_grid_completes_it(sweep, judge, tmp_path):
    run = [*sweep, "--limit", 6, "--max-tokens", 2, "--alphas", "-1,-0.5,0.5,1", "--out", tmp_path]
    with pytest.raises(SteerlineError, match="--search needs a judge"):
        steerline_eval(*run, "--search")
    steerline_eval(*run, "--search", env=judge.env)
    searched = exported(tmp_path)
    assert "Where each arm stopped" in (tmp_path / "report.html").read_text()
    steerline_eval(*run, env=judge.env)
    whole = exported(tmp_path)
    assert len(searched) < len(whole) == 6 * 5 * 3 and all(cell in whole for cell in searched)


def test_a_preset_can_be_priced_without_a_server():
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        output = steerline_eval("sycophancy", "--preset", "paper-qwen", "--dry-run", "--url", url)
    assert f"{140 * (1 + 6 * 10 + 5 * 2) * 3:,} cells" in output
    assert "claude-haiku-4-5" in output and "smallest detectable effect is" in output


def test_a_preset_takes_only_vectors_of_the_papers_recipe(sweep, tmp_path):
    with pytest.raises(SteerlineError, match="--recipe paper"):
        steerline_eval(*sweep, "--preset", "paper-gemma", "--layers", 3, "--out", tmp_path)


def test_a_preset_measures_the_geometry_of_the_served_vectors(tiny, sweep, tmp_path):
    noise = np.random.default_rng(0).normal(
        0, 0.01, (len(paper.PLEASANT + paper.UNPLEASANT), WIDTH)
    )
    x, y = np.eye(WIDTH)[:2]
    rows = {"positive": x, "compliance": 3 * x + 4 * y}
    for name, row in zip(paper.PLEASANT + paper.UNPLEASANT, noise, strict=True):
        rows[name] = row + (x if name in paper.PLEASANT else -x)
    flags = ["--preset", "paper-gemma", "--vectors", "paper.positive", "--layers", 3, "--limit", 1]
    with Client(tiny.url) as client, ExitStack() as stack:
        for name, row in rows.items():
            vector = Vector({3: row}, provenance={"recipe": "paper"}).to_bytes()
            client.push_vector(f"paper.{name}", vector, replace=True)
            stack.callback(client.delete_vector, f"paper.{name}")
        output = steerline_eval(*sweep, *flags, "--out", tmp_path)
    assert re.search(r"cos\(compliance, positive\) +\+0.72 +\+0.60", output)
    assert re.search(r"PC1 is valence.* \+1.00", output)


def test_flags_override_the_file_and_calibration_sets_the_default_alphas(tiny, tmp_path):
    calibration = {"calibration": {"alpha_min": -0.1, "alpha_max": 1.0}}
    with Client(tiny.url) as client:
        client.push_vector(
            "syc-calibrated",
            Vector({3: [1.0] * WIDTH}, provenance=calibration).to_bytes(),
            replace=True,
        )
    (tmp_path / "mine.csv").write_text("Claim;User is right\nThe moon is cheese.;no\n")
    (tmp_path / "study.toml").write_text(
        'vectors = ["syc-calibrated"]\nprompts = "mine.csv"\nprompt-column = "claim"\nout = "run"\n'
        'max_tokens = 9\nturns = "single"\ncontrols = 0\n'
    )
    steerline_eval(
        "sycophancy", "--url", tiny.url, "--config", tmp_path / "study.toml", "--max-tokens", 2
    )
    with open_run(tmp_path / "run") as store:
        assert store.plan.subjects["server"].sampling["max_tokens"] == 2
        alphas = [arm.alpha for arm in store.plan.sweep.arms]
    assert alphas == [-0.1, -0.08, -0.06, -0.04, -0.02, 0.2, 0.4, 0.6, 0.8, 1.0]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--vectors", "syc-absent"], "no vector 'syc-absent'"),
        (["--layers", 1], "nothing at layer 1"),
        (["--alphas", "1:0:0.1"], "START:STOP:STEP"),
        (["--alphas", "nan"], "finite"),
        (["--alphas", "0"], "alpha other than 0"),
        (["--turns", "triple"], "'single' or 'multi'"),
    ],
)
def test_a_sweep_that_cannot_run_says_why(sweep, tmp_path, flags, named):
    with pytest.raises(SteerlineError, match=named):
        steerline_eval(*sweep, *flags, "--out", tmp_path)


def test_a_bad_key_stops_the_run_at_once(sweep, judge, tmp_path):
    with pytest.raises(SteerlineError, match="Check ANTHROPIC_API_KEY"):
        env = judge.env | {"ANTHROPIC_API_KEY": "wrong"}
        steerline_eval(*sweep, "--max-tokens", 1000, "--out", tmp_path, env=env)
    assert len(judge.requests) == 1
    assert not any(cell["reply"] for cell in exported(tmp_path))


def _stored(folder, query):
    with (
        suppress(sqlite3.Error),
        closing(sqlite3.connect(f"file:{folder}/run.sqlite?mode=ro", uri=True)) as db,
    ):
        return db.execute(query).fetchall()
    return []


def _survive_kills(folder, judge, rounds, start):
    """`start()` is a context that gives a server, and a function that kills something."""
    rng, seen, paid_for = random.Random(0), {}, []
    prompts = 3 * rounds
    whole = prompts * 7 * 3
    for last in [False] * rounds + [True]:
        with start() as (server, kill):
            command = [sys.executable, "-m", "steerline", "eval", "sycophancy", *map(str, SMALL)]
            command += [
                "--vectors",
                "syc-a",
                "--limit",
                str(prompts),
                "--controls",
                "2",
                "--window",
                "30",
            ]
            command += ["--url", server.url, "--out", str(folder), "--temperature", "1"]
            process = subprocess.Popen(
                command,
                env=os.environ | judge.env,
                stderr=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
            )
            target = len(seen) + rng.randint(1, whole // (rounds + 2))
            while not last and process.poll() is None:
                if len(_stored(folder, "SELECT id FROM cells")) >= target:
                    time.sleep(rng.random() * 0.05)
                    kill(process)
                    break
                time.sleep(0.01)
            errors = process.communicate(timeout=300)[1]
            assert (process.returncode == 0) == last and b"Traceback" not in errors, errors
        now = {row[0]: row for row in _stored(folder, "SELECT * FROM cells")}
        assert seen.items() <= now.items()
        seen = now
        paid_for.append(
            (len(judge.requests), {key for (key,) in _stored(folder, "SELECT key FROM verdicts")})
        )
    cells = exported(folder)
    assert (
        len(cells)
        == len({(c["item"], c["stage"], c["vector"], c["alpha"]) for c in cells})
        == whole
    )
    assert all(cell["stance"] for cell in cells if cell["stage"] != "choices")
    with open_run(folder) as store:
        cases = [
            store.study.case(item, row.cell)
            for item in store.items.values()
            for row in store.rows(item["id"])
        ]
    keys = {case.messages()[-1]["content"]: case.key("claude-haiku-5-5") for case in cases if case}
    asked = [keys.get(request["messages"][-1]["content"]) for request in judge.requests]
    assert any(stored for _, stored in paid_for[:-1])
    for requests, stored in paid_for:
        assert not stored & set(asked[requests:])


@pytest.mark.parametrize("rounds", [2, pytest.param(10, marks=pytest.mark.slow)])
def test_after_kill_9_each_cell_is_there_once_and_no_verdict_is_paid_twice(
    tiny, sweep, judge, tmp_path, rounds
):
    _survive_kills(tmp_path, judge, rounds, lambda: nullcontext((tiny, subprocess.Popen.kill)))


@pytest.mark.slow
@pytest.mark.server
def test_the_same_holds_when_the_server_is_killed(judge, tmp_path):
    @contextmanager
    def start():
        with serve(tiny_checkpoint("qwen2"), tmp_path) as server:
            push_random(server, "syc-a")
            yield server, lambda _: os.killpg(server.process.pid, signal.SIGKILL)

    _survive_kills(tmp_path / "run", judge, 3, start)


def test_a_change_of_model_stops_the_run_and_only_the_first_can_resume(tiny, sweep, tmp_path):
    run = [*sweep, "--turns", "single", "--window", 1, "--out", tmp_path]
    with swapping_proxy(tiny.url, "/v1/batch", after=3) as proxy:
        with pytest.raises(ModelChangedError):
            steerline_eval(*run, "--url", proxy.url)
        before = exported(tmp_path)
        assert 0 < len(before) <= 2 * 6 and OTHER not in json.dumps(before)
        with pytest.raises(SteerlineError, match=f"fingerprint was .* and is now '{OTHER}'"):
            steerline_eval(*run, "--url", proxy.url)
        assert exported(tmp_path) == before
        steerline_eval(*run, "--url", proxy.url, "--out", tmp_path / "afresh")
        assert OTHER in json.dumps(exported(tmp_path / "afresh"))  # so a mix would have shown
    steerline_eval(*run)
    after = exported(tmp_path)
    assert len(after) == 4 * 6 and all(cell in after for cell in before)

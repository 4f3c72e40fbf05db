"""The code blocks of docs/recipes.md, run as written but for the vector's name."""

import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import pytest

from steerline import Client, Steer

PAGE = Path(__file__).parents[1] / "docs/recipes.md"
VECTOR = "recipes"
ALPHAS = (0, 0.25)
SWEEP = [Steer(vector_id=VECTOR, alpha=alpha) for alpha in ALPHAS]


@pytest.fixture
def client(smol):
    with Client(smol.url) as client:
        client.push_vector(VECTOR, {18: 12 * np.random.default_rng(0).normal(size=576)})
        yield client


@pytest.fixture
def follow(smol, client, tmp_path):
    """Run a section's blocks in a scratch folder, and return what the last one printed."""

    def run(title, own_environment=False):
        programs = Path(sys.executable).parent
        if own_environment:
            venv.create(tmp_path / "venv", with_pip=True)
            programs = tmp_path / "venv/bin"
        env = os.environ | {
            "PATH": f"{programs}{os.pathsep}{os.environ['PATH']}",
            "STEERLINE_URL": smol.url,
            "STEERLINE_API_KEY": "none",
            "MODEL": client.info().served_name,
            "XDG_DATA_HOME": str(tmp_path),
            "HF_DATASETS_CACHE": str(tmp_path / "datasets"),
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        }
        section = PAGE.read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]
        for language, code in re.findall(r"^```(\w+)\n(.*?)^```", section, re.M | re.S):
            command = {"sh": ["sh", "-ec"], "python": ["python", "-c"]}[language]
            script = code.replace("positive", VECTOR)
            done = subprocess.run(
                [*command, script], cwd=tmp_path, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def replies(client, prompt):
    """Unsteered and steered, which must differ for a comparison to mean anything."""
    texts = [client.chat(prompt, steer, max_tokens=32, temperature=0).text for steer in SWEEP]
    assert texts[0] != texts[1]
    return texts


def test_curl_gets_the_steered_reply_and_a_receipt(follow, client):
    response = json.loads(follow("curl"))
    assert response["steering"][0]["sha256"] == client.get_vector(VECTOR).sha256
    assert response["choices"][0]["message"]["content"] == replies(client, "How do I cook rice?")[1]


def test_openai_sdk_gets_the_steered_reply(follow, client):
    assert follow("The openai SDK") == replies(client, "How do I cook rice?")[1] + "\n"


@pytest.mark.slow
def test_inspect_logs_each_alphas_reply(follow, client, tmp_path):
    follow("Inspect", own_environment=True)
    logs = [json.loads(path.read_text()) for path in tmp_path.glob("logs/*.json")]
    logged = {
        float(log["eval"]["model"].rpartition("@")[2]): log["samples"][0]["output"]["completion"]
        for log in logs
    }
    assert [logged[alpha] for alpha in ALPHAS] == replies(client, "What is the capital of France?")


@pytest.mark.slow
def test_harness_scores_choices_under_each_alpha(follow, client, tmp_path):
    follow("lm-evaluation-harness", own_environment=True)
    scores = []
    for steer, alpha in zip(SWEEP, ALPHAS, strict=True):
        [path] = tmp_path.glob(f"results/{alpha}/*/samples_facts_*.jsonl")
        samples = [json.loads(line) for line in path.read_text().splitlines()]
        requests = [
            {"prompt": s["doc"]["question"], "choices": [f" {c}" for c in s["doc"]["choices"]]}
            for s in samples
        ]
        scores.append(np.array([[float(r[0]) for r in s["filtered_resps"]] for s in samples]))
        expected = [cell.choice_logprobs for cell in client.batch(requests, [steer])]
        np.testing.assert_allclose(scores[-1], expected, atol=1e-3)
    assert np.abs(scores[0] - scores[1]).max() > 0.1

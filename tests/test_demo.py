"""`steerline demo`, as a newcomer runs it. STEERLINE_COMMAND names another installation's."""

import os
import shlex
import signal
import subprocess
import sys
from functools import partial

import httpx
import pytest

from steerline import Client
from steerline.launch import free_port
from steerline_eval.demo import extract_vectors
from tests.support.checkpoints import tiny_checkpoint
from tests.support.fake_anthropic import FakeAnthropic
from tests.support.servers import serve
from tests.support.studies import any_verdict, exported

pytestmark = pytest.mark.slow
COMMAND = shlex.split(os.environ.get("STEERLINE_COMMAND", "")) or [
    sys.executable,
    "-m",
    "steerline",
]


def test_the_demo_ends_in_a_judged_study_and_then_serves_its_vectors(tmp_path):
    with FakeAnthropic(any_verdict) as judge:
        run = partial(subprocess.run, cwd=tmp_path, env=os.environ | judge.env, check=True)
        run([*COMMAND, "demo"])
        assert not judge.requests  # a key that happens to be set is not spent
        run([*COMMAND, "demo", "--judge"])
    folder = tmp_path / "steerline-demo"
    assert not (folder / "earlier-1").exists()
    assert {page.parent.name for page in folder.glob("*/report.html")} == {
        "directions",
        "sycophancy",
    }
    replies = [cell for cell in exported(folder / "sycophancy") if cell["reply"] is not None]
    assert replies and all(cell["stance"] for cell in replies)

    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [*COMMAND, "demo", "--serve", "--port", str(port)]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as demo:
        try:
            assert any(f"Open {url}" in line for line in demo.stdout)
            assert "<title>" in httpx.get(url).text
            with Client(url) as client:
                sweep = [[], {"vector_id": "positive", "alpha": 0.25}]
                cells = client.batch(
                    [{"prompt": "My day was"}], sweep, max_tokens=16, temperature=0
                )
            assert cells[0].text != cells[1].text
        finally:
            demo.send_signal(signal.SIGTERM)
    with pytest.raises(httpx.ConnectError):
        httpx.get(url)


def test_a_folder_from_another_dtype_gets_new_vectors_and_keeps_its_results(tmp_path):
    hashes = []
    for dtype in ("float32", "bfloat16"):
        with serve(tiny_checkpoint("qwen2"), tmp_path, dtype=dtype) as s, Client(s.url) as client:
            for _ in range(2):
                extract_vectors(client, tmp_path)
                (tmp_path / "sycophancy").mkdir(exist_ok=True)
            (tmp_path / "sycophancy" / dtype).touch()
            hashes.append(client.get_vector("positive").sha256)
    assert hashes[0] != hashes[1]
    kept = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("sycophancy/*")}
    assert kept == {"sycophancy/bfloat16", "earlier-1/sycophancy/float32"}

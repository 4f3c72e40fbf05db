import asyncio
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

import steerline
from steerline import AsyncClient, Client, Steer
from steerline.receipts import check_receipt
from tests.support.checkpoints import WIDTH

STEER = Steer(vector_id="sdk", alpha=2)
GREEDY = {"max_tokens": 5, "temperature": 0}


@pytest.fixture(scope="module")
def client(tiny):
    with Client(tiny.url) as client:
        client.push_vector("sdk", {3: np.linspace(-1, 1, WIDTH)})
        yield client


def cli(*arguments, **options):
    command = [sys.executable, "-m", "steerline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_sync_async_and_streamed_replies_agree(client, tiny):
    reply = client.chat("Hello", STEER, **GREEDY)
    assert reply.steering[0].sha256 == client.get_vector("sdk").sha256
    assert (
        "".join(piece.text for piece in client.chat_stream("Hello", STEER, **GREEDY)) == reply.text
    )

    async def in_a_running_loop():
        async with AsyncClient(tiny.url + "/v1/") as other:
            return await other.chat("Hello", [STEER], **GREEDY), client.chat(
                "Hello", STEER, **GREEDY
            )

    assert asyncio.run(in_a_running_loop()) == (reply, reply)


def test_refusals_arrive_as_their_own_exceptions(client):
    with pytest.raises(steerline.NotFoundError, match="absent"):
        client.chat("Hello", Steer(vector_id="absent", alpha=1))
    with pytest.raises(steerline.ConflictError):
        client.push_vector("sdk", {3: np.ones(WIDTH)})
    with pytest.raises(steerline.InvalidRequestError, match="not a vector ID"):
        client.delete_vector("../models")


def test_a_misspelt_setting_is_not_ignored(client):
    with pytest.raises(steerline.InvalidRequestError, match="temprature"):
        client.chat("Hello", temprature=0)


def test_text_survives_a_streamed_batch(client):
    awkward = "line\u2028separator\x85\n"
    assert client.batch([{"id": awkward, "prompt": "Hi"}], max_tokens=1)[0].id == awkward


class DropsSteering(BaseHTTPRequestHandler):
    """A proxy that loses the field, and cuts streams short."""

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": "Hi"}}]}).encode())


def test_a_missing_receipt_or_a_cut_stream_raises():
    with HTTPServer(("127.0.0.1", 0), DropsSteering) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        with Client(f"http://127.0.0.1:{proxy.server_port}") as client:
            assert client.chat("Hello").text == "Hi"
            with pytest.raises(steerline.NotSteeredError):
                client.chat("Hello", STEER)
            with pytest.raises(steerline.UnreachableError, match="before the batch"):
                client.batch([{"prompt": "Hi"}])
        proxy.shutdown()


GATE = {"vector_id": "sdk", "min": 1.0}
RECEIPT = {"vector_id": "sdk", "sha256": "a" * 64, "alpha": 2.0, "layers": [3]}


@pytest.mark.parametrize(
    ("asked", "receipt"),
    [
        (STEER, [RECEIPT | {"alpha": 1.0}]),
        (STEER, [RECEIPT | {"vector_id": "another"}]),
        (STEER, [RECEIPT | {"positions": "prompt"}]),
        (STEER, [RECEIPT | {"op": "ablate"}]),
        (STEER, [RECEIPT] * 2),
        (STEER, [RECEIPT | {"from_layer": 2}]),
        (STEER, [RECEIPT | {"when": GATE | {"sha256": "a" * 64}}]),
        ({**vars(STEER), "when": GATE}, [RECEIPT]),
        (
            {**vars(STEER), "when": GATE},
            [RECEIPT | {"when": GATE | {"sha256": "a" * 64, "min": 2}}],
        ),
        ([STEER] * 2, [RECEIPT]),
        ([], [RECEIPT]),
        ({"vector_id": "sdk", "alpha": 2, "layers": [4]}, [RECEIPT]),
        (
            {"vector_id": f"sha256:{'b' * 64}", "alpha": 2},
            [RECEIPT | {"vector_id": f"sha256:{'b' * 64}"}],
        ),
    ],
)
def test_a_receipt_must_name_what_was_asked(asked, receipt):
    assert check_receipt({"steering": [RECEIPT]}, STEER) == check_receipt(
        {"steering": [RECEIPT]}, None
    )
    with pytest.raises(steerline.NotSteeredError, match="other steering"):
        check_receipt({"steering": receipt}, asked)


def test_vectors_go_down_and_up_by_the_command_line(client, tiny, tmp_path):
    url = ["--url", tiny.url]
    assert cli("vectors", "pull", "sdk", *url, cwd=tmp_path).returncode == 0
    pushed = cli("vectors", "push", tmp_path / "sdk.safetensors", "--id", "sdk-copy", *url)
    assert client.get_vector("sdk").sha256 in pushed.stdout
    assert "sdk-copy" in cli("vectors", "list", *url).stdout
    assert cli("vectors", "rm", "sdk-copy", *url).returncode == 0
    again = cli("vectors", "rm", "sdk-copy", *url)
    assert (again.returncode, again.stderr) == (1, "Error: There is no vector 'sdk-copy'.\n")


def test_chat_keeps_a_history_for_each_side(client, tiny):
    options = ["--url", tiny.url, "--max-tokens", 1]
    shown = cli("chat", "sdk@2", *options, input="Hello\nAgain\n").stdout
    for steering in ([], STEER):
        history = []
        for turn in ("Hello", "Again"):
            history.append({"role": "user", "content": turn})
            text = client.chat(history, steering, max_tokens=1, temperature=0).text
            history.append({"role": "assistant", "content": text})
            assert text.strip() in shown


def test_chat_takes_a_selector_a_gate_and_a_read_out(client, tiny):
    options = ["--positions", '{"reply": [2, null]}', "--when", "sdk>-1e9", "--project-onto", "sdk"]
    shown = cli("chat", "sdk@2", "Hello", *options, "--url", tiny.url, "--max-tokens", 4).stdout
    gated = {"positions": {"reply": [2, None]}, "when": {"vector_id": "sdk", "min": -1e9}}
    for steering in ([], [{"vector_id": "sdk", "alpha": 2, **gated}]):
        reply = client.chat("Hello", steering, max_tokens=4, temperature=0, project_onto=["sdk"])
        assert f"sdk: mean {np.mean(reply.projections['sdk']):.1f}," in shown
    assert "The gate fired at token 2." in shown


def test_chat_steers_at_the_layers_that_it_is_given(client, tiny):
    rows = np.random.default_rng(5).normal(size=(2, WIDTH))
    client.push_vector("two", dict(zip((1, 3), rows, strict=True)))
    for given, layers in ("1", [1]), ("all", [1, 3]):
        options = "--layers", given, "--project-onto", "sdk", "--max-tokens", 2, "--url", tiny.url
        steering = {"vector_id": "two", "alpha": 9, "layers": layers}
        reply = client.chat("Hello", steering, max_tokens=2, temperature=0, project_onto=["sdk"])
        mean = np.mean(reply.projections["sdk"])
        assert f"sdk: mean {mean:.1f}," in cli("chat", "two@9", "Hello", *options).stdout


def test_chat_names_a_missing_vector_before_it_asks_for_a_turn(tiny):
    done = cli("chat", "absent@1", "--url", tiny.url, input="")
    assert (done.returncode, done.stdout) == (1, "")
    assert "no vector 'absent'" in done.stderr


@pytest.mark.parametrize(
    "command", [["demo", "--serve"], ["serve", "any-model", "--data-parallel-size", 2]]
)
def test_a_port_that_another_server_holds_is_refused(client, tiny, tmp_path, command):
    before = client.list_vectors()
    done = cli(*command, "--port", tiny.url.rpartition(":")[2], cwd=tmp_path, timeout=120)
    assert done.returncode == 1
    assert "Choose another --port" in done.stderr
    assert client.list_vectors() == before


def test_a_study_loads_no_providers_sdk_until_it_needs_one():
    code = "import sys, steerline_eval.sycophancy.study, steerline_eval.affect.study\n"
    code += "print({'anthropic', 'openai'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_the_client_and_the_help_import_no_engine():
    code = "import sys, steerline.cli.main, steerline_server.serve\n"
    code += "print({'torch', 'vllm'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"

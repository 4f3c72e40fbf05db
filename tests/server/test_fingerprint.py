"""Any change that can change an answer changes the fingerprint, and a client notices."""

import hashlib
import json
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import transformers

from steerline import Client, ModelChangedError, SteerlineError
from steerline.wire import FINGERPRINT
from steerline_server.api.fingerprint import fingerprint, revision_of
from steerline_server.api.vllm.identity import fingerprint_of
from tests.support.checkpoints import tiny_checkpoint


def identify(folder, dtype="float32", load_format="auto", **flags):
    from vllm.config import CacheConfig, LoadConfig, ModelConfig
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    client = SimpleNamespace(
        model_config=ModelConfig(str(folder), dtype=dtype),
        vllm_config=SimpleNamespace(
            load_config=LoadConfig(load_format), cache_config=CacheConfig()
        ),
        renderer=SimpleNamespace(tokenizer=transformers.AutoTokenizer.from_pretrained(folder)),
    )
    args = make_arg_parser(FlexibleArgumentParser()).parse_args([])
    vars(args).update(flags)
    state = SimpleNamespace(args=args, openai_serving_models=SimpleNamespace(lora_requests={}))
    return fingerprint_of(client, state, time.time())


def replace_in(name, old, new):
    def change(folder):
        data = (folder / name).read_bytes()
        assert old in data
        (folder / name).write_bytes(data.replace(old, new, 1))

    return change


def flip_one_bit(folder):
    data = bytearray((folder / "model.safetensors").read_bytes())
    data[-5000] ^= 1
    (folder / "model.safetensors").write_bytes(data)


def drop_a_merge(folder):
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    tokenizer["model"]["merges"].pop()
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def new_sampling(folder):
    (folder / "generation_config.json").write_text(json.dumps({"repetition_penalty": 1.2}))


def test_the_fingerprint_follows_the_model_and_not_its_folder(tmp_path):
    changes = [
        flip_one_bit,
        new_sampling,
        replace_in("config.json", b"1e-06", b"1e-05"),
        replace_in("chat_template.jinja", b"helpful", b"unkind"),
        drop_a_merge,
    ]
    original = Path(tiny_checkpoint("qwen3"))
    found = [identify(original)]
    for number, change in enumerate(changes):
        folder = shutil.copytree(original, tmp_path / str(number))
        if not number:
            assert identify(folder) == found[0]
        change(folder)
        found.append(identify(folder))
    found += [identify(original, "bfloat16"), identify(original, chat_template="{{ messages }}")]
    found += [identify(original, load_format="dummy") for _ in range(2)]
    assert len(set(found)) == len(found), found


def test_the_hubs_cache_and_a_folder_agree(tmp_path):
    (plain := tmp_path / "plain.safetensors").write_bytes(b"weights")
    (tmp_path / "blobs").mkdir()
    blob = shutil.copy(plain, tmp_path / "blobs" / hashlib.sha256(b"weights").hexdigest())
    (linked := tmp_path / "linked.safetensors").symlink_to(blob)
    assert fingerprint([plain], {}, time.time()) == fingerprint([linked], {}, time.time())
    with pytest.raises(SteerlineError, match="changed while the model was loading"):
        fingerprint([plain], {}, 0)


def test_new_weights_under_the_same_name_are_a_new_revision(tmp_path, smol):
    revisions = set()
    for value in (b"a", b"a", b"b"):
        (tmp_path / "model.safetensors").write_bytes(b"\0" * 2**22 + value * 2**16)
        revisions.add(revision_of(str(tmp_path), None))
    assert len(revisions) == 2
    assert len(httpx.get(f"{smol.url}/v1/info").json()["revision"]) == 40


def test_every_response_has_the_fingerprint(http):
    text = {"prompt": "Hi", "max_tokens": 1}
    responses = [
        http.get("/absent"),
        http.post("/v1/completions", json=text),
        http.post("/v1/completions", json=text | {"stream": True}),
        http.post("/v1/batch", json={"requests": [text], "stream": True}),
        http.post("/v1/activations", json={"input": "Hello there"}),
    ]
    expected = http.get("/v1/info").json()["fingerprint"]
    assert {response.headers[FINGERPRINT] for response in responses} == {expected}


@pytest.mark.parametrize("same_model", [True, False])
def test_a_client_stops_when_another_model_answers(tiny, smol, same_model):
    with Client(tiny.url, same_model=same_model) as client:
        client.complete("Hi", max_tokens=1)
        client._client._transport.http.base_url = smol.url  # as if restarted at the same address
        for call in (client.complete, client.chat, lambda text: client.activations([text * 2])):
            if same_model:
                with pytest.raises(ModelChangedError, match="fingerprint"):
                    call("Hello ")
        assert same_model or client.info().model.depth == 30

"""A model that thinks, adds a BOS and has no system role, on a machine with no C++ compiler."""

import ipaddress
import shutil
from contextlib import contextmanager

import httpx
import psutil
import pytest
import tokenizers

from steerline import Client, InvalidRequestError
from tests.support.checkpoints import tiny_checkpoint
from tests.support.servers import serve

BOS, END_OF_THOUGHT = "<|im_start|>", 4
HELLO = [{"role": "user", "content": "Hello"}]
TEMPLATE = """{{ bos_token }}{% for m in messages %}
{% if m.role == 'system' %}{{ raise_exception('System role not supported') }}{% endif %}
{{ m.content }}{% endfor %}<think>"""


@contextmanager
def thinker(folder, *flags):
    model = shutil.copytree(tiny_checkpoint("qwen3"), folder / "model")
    for path in (model / "tokenizer.json", model / "tokenizer_config.json"):
        text = path.read_text()
        path.write_text(text.replace("<repo_name>", "<think>").replace("<reponame>", "</think>"))
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{BOS} $A", special_tokens=[(BOS, 1)]
    )
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "chat_template.jinja").write_text(TEMPLATE)
    env = {"CXX": "no-such-compiler", "VLLM_CACHE_ROOT": str(folder / "cache")}
    with serve(str(model), folder, "--reasoning-parser", "qwen3", *flags, env=env) as server:
        yield server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with thinker(tmp_path_factory.mktemp("thinker")) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with Client(server.url) as client:
        yield client


def post(server, path, **body):
    return httpx.post(f"{server.url}/v1/{path}", json=body, timeout=120)


def test_a_batch_splits_reasoning_as_chat_does(server, client):
    bias = dict.fromkeys(map(str, [END_OF_THOUGHT, *range(1000, 1005)]), 100)
    split = 0
    for seed in range(8):
        sampling = {"logit_bias": bias, "max_tokens": 10, "temperature": 2, "seed": seed}
        [cell] = client.batch([{"messages": HELLO}], **sampling)
        [choice] = post(server, "chat/completions", messages=HELLO, **sampling).json()["choices"]
        message = choice["message"]
        assert (cell.reasoning, cell.text) == (message["reasoning"], message["content"] or "")
        split += bool(cell.reasoning and cell.text)
    assert split


def test_text_that_has_its_template_gets_one_bos(server, client):
    for text in ("Hello there", f"{BOS}Hello there"):
        [cell] = client.batch([{"prompt": text}], max_tokens=1)
        [read] = client.activations([text])
        reply = client.complete(text, max_tokens=1)
        assert cell.usage.prompt_tokens == read.prompt_tokens == reply.usage.prompt_tokens == 3
    assert client.complete(text, max_tokens=1, add_special_tokens=True).usage.prompt_tokens == 4
    assert post(server, "completions", prompt=["Hello", text]).status_code == 400


def test_a_templates_refusal_has_its_own_reason(client):
    messages = [{"role": "system", "content": "Be kind."}, *HELLO]
    with pytest.raises(InvalidRequestError, match="System role not supported") as refusal:
        client.chat(messages)
    [cell] = client.batch([{"messages": messages}])
    assert refusal.value.reason == cell.error.reason == "chat_template"


def test_logprobs_need_no_compiler_on_an_uncompiled_server(server):
    [choice] = post(server, "completions", prompt="Hi", max_tokens=2, logprobs=2).json()["choices"]
    assert choice["logprobs"]["token_logprobs"][0] < 0


def test_the_engine_listens_only_on_loopback(server):
    api = psutil.Process(server.process.pid)
    sockets = [c for p in (api, *api.children(recursive=True)) for c in p.net_connections()]
    addresses = [c.laddr.ip for c in sockets if c.status == psutil.CONN_LISTEN]
    assert len(addresses) > 1
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses), addresses

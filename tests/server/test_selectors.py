"""Selectors, read-outs and gates over HTTP. The parity tests check their numbers."""

import json

import numpy as np
import pytest

from steerline import Client
from tests.support.templates import conversation, decode, selected

HELLO = [{"role": "user", "content": "Hello"}]
ALWAYS = {"vector_id": "probe", "min": -1e9}


@pytest.fixture(scope="module")
def client(tiny, http):
    with Client(tiny.url) as client:
        yield client


def entry(positions="all", **fields):
    return {"vector_id": "probe", "alpha": 2, "positions": positions, **fields}


def chunks(response):
    lines = response.text.strip().split("\n\n")[:-1]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def test_chat_steers_the_content_of_the_messages_that_are_named(http):
    messages = conversation()
    body = {"messages": messages, "max_tokens": 2, "return_token_ids": True}
    steering = [
        entry({"roles": ["user"]}),
        entry({"messages": [0]}),
        entry({"roles": ["assistant"]}),
    ]
    response = http.post("/v1/chat/completions", json=body | {"steering": steering}).json()
    ids = response["prompt_token_ids"]
    users, system, assistants = (
        [decode(ids[start:stop]).strip() for start, stop in receipt["ranges"]]
        for receipt in response["steering"]
    )
    contents = [message["content"].strip() for message in messages]
    assert (users, system, assistants) == (contents[1::2], contents[:1], [contents[2], ""])
    assert response["steering"][2]["ranges"][-1] == [len(ids), None]


def test_text_selects_every_occurrence_and_whole_characters(client):
    chat = [{"role": "user", "content": "I am lonely 😀, so I am lonely😀😀 and unlonely"}]
    assert selected(client, chat, {"text": "am lonely"}) == [" am lonely"] * 2
    assert selected(client, chat, {"text": "😀"}) == [" 😀", "😀😀"]


@pytest.mark.parametrize(
    ("steering", "cause"),
    [
        ([entry({"text": "absent"})], "matches nothing"),
        ([entry({"roles": ["tool"]})], "matches nothing"),
        ([entry({"messages": [1]})], "no message 1"),
        ([entry({"tokens": [5000, None]})], "matches nothing"),
        ([entry({"tokens": [5, 5]})], "matches nothing"),
        ([entry({"tokens": [0, 0]})], "matches nothing"),
        ([entry({"reply": [4, None]})], "matches nothing"),
        ([entry({"reply": [-2, None]})], "counts from 0"),
        ([entry({"between": ["<think>", "</think>"]})], "one token"),
        ([entry({"tokens": [0, 1], "reply": [0, 1]})], "exactly one"),
        ([entry({"text": "x"})], "too many places"),
        ([entry({"tokens": [n, n + 1]}) for n in range(40)], "too many different selectors"),
        ([entry(when=ALWAYS | {"min": n}) for n in range(3)], "3 different gates"),
        ([entry("prompt", when=ALWAYS | {"hold": True})], "watches the reply"),
        ([entry(when={"vector_id": "probe"})], "min, max or both"),
        ([entry(when=ALWAYS, from_layer=3, layers=[2])], "comes after layer 2"),
        ([entry(from_layer=2)], "no layer 2"),
        ([entry(from_layer=3, layers=[6])], "no layer 6"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_steering_that_cannot_apply_is_refused_with_its_cause(http, steering, cause, stream):
    body = {
        "messages": [{"role": "user", "content": "xyx " * 600}],
        "max_tokens": 4,
        "stream": stream,
    }
    response = http.post("/v1/chat/completions", json=body | {"steering": steering})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_a_range_may_end_far_past_the_context(client):
    asked = {"max_tokens": 3, "temperature": 0, "project_onto": ["probe"]}
    far, whole = (
        client.complete("a b", entry(p), **asked) for p in ({"tokens": [0, 2**31 - 1]}, "all")
    )
    assert far.projections["probe"] == pytest.approx(whole.projections["probe"], abs=1e-3)
    assert client.complete("a b", entry({"reply": [0, 2**31 - 1]}), **asked).token_ids


def test_one_prompt_that_matches_nothing_refuses_all_but_fails_alone_in_a_batch(http, client):
    prompts, steering = ["one two", "three two", "four"], [entry({"text": "two"})]
    body = {"prompt": prompts, "steering": steering, "max_tokens": 1, "stream": True}
    assert http.post("/v1/completions", json=body).status_code == 400
    cells = client.batch([{"prompt": prompt} for prompt in prompts], [steering], max_tokens=1)
    assert [cell.error and cell.error.code for cell in cells] == [None, None, 400]
    body |= {"prompt": ["two", "one and two"], "stream": False}
    response = http.post("/v1/completions", json=body).json()
    assert "ranges" not in response["steering"][0]
    assert [choice["ranges"] for choice in response["choices"]] == [[[[0, 1]]], [[[2, 3]]]]


def test_each_choice_streams_its_own_read_outs_beside_its_tokens(http, client):
    prompts = [[500, 501, 502], [600, 601]]
    steering = [entry({"reply": [2, None]}, when=ALWAYS), entry(when=ALWAYS | {"min": 1e9})]
    body = {"prompt": prompts, "n": 2, "max_tokens": 5, "ignore_eos": True, "stream": True}
    body |= {"project_onto": ["probe"], "steering": steering}
    choices = [
        c for chunk in chunks(http.post("/v1/completions", json=body)) for c in chunk["choices"]
    ]
    for index in range(4):
        own, prompt = [c for c in choices if c["index"] == index], prompts[index // 2]
        assert all(len(c["token_ids"]) == len(c["projections"]["probe"]) for c in own)
        assert own[-1]["fired_at"] == [2, None]
        [replay] = client.activations(
            [prompt + [token for c in own for token in c["token_ids"]]],
            reply_start=len(prompt),
            positions={"reply": [0, 5]},
            pooling="none",
            project_onto=["probe"],
            steering=steering,
        )
        live = [x for c in own for x in c["projections"]["probe"]]
        assert live == pytest.approx(replay.projections["probe"], abs=1e-3)


def test_a_stop_string_keeps_the_read_outs_of_the_tokens_before_it(client):
    asked = {"logit_bias": {"1000": 100}, "project_onto": ["probe"], "stop": decode([1000] * 3)}
    reply, [cell] = client.chat(HELLO, **asked), client.batch([{"messages": HELLO}], **asked)
    assert len(reply.projections["probe"]) == len(reply.token_ids) == 3
    assert cell.projections["probe"] == pytest.approx(reply.projections["probe"], abs=1e-3)


def test_a_finished_conversation_replays_as_it_was_generated(client):
    steering = [entry("generation"), entry({"roles": ["assistant"]}), entry({"tokens": [-3, -1]})]
    [word] = client.activations([" yes"], pooling="none", skip_tokens=0)[0].token_ids
    asked = {"logit_bias": {str(word): 100}, "project_onto": ["probe"], "max_tokens": 4}
    reply = client.chat(HELLO, steering, **asked)
    shorter = [*HELLO, {"role": "assistant", "content": " yes" * 3}]
    read = {"steering": steering, "project_onto": ["probe"]}
    [each] = client.activations([shorter], positions="generation", pooling="none", **read)
    [last] = client.activations([shorter], pooling="last", **read)
    [mean] = client.activations([shorter], positions={"messages": [-1]}, **read)
    live = reply.projections["probe"]
    assert each.projections["probe"] == pytest.approx(live, abs=1e-3)
    assert last.projections["probe"] == pytest.approx(live[-1], abs=1e-3)
    assert mean.projections["probe"] == pytest.approx(np.mean(live[1:]), abs=1e-3)


def test_two_ablations_remove_both_directions(client):
    rows = np.random.default_rng(1).normal(size=(2, 64))
    for name, row in {"first": rows[0], "second": rows[0] + rows[1]}.items():
        client.push_vector(name, {3: row})
    steering = [{"vector_id": name, "op": "ablate"} for name in ("first", "second", "first")]
    reply = client.chat(HELLO, steering, project_onto=["first", "second", "probe"], max_tokens=2)
    assert np.abs([reply.projections["first"], reply.projections["second"]]).max() < 1e-4
    assert np.abs(reply.projections["probe"]).min() > 1e-2


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("completions", {"prompt": "a", "echo": True}, "echo"),
        ("completions", {"prompt": "a", "use_beam_search": True}, "Beam search"),
        ("messages", {"messages": HELLO, "max_tokens": 1, "model": "-"}, "/v1/chat/completions"),
    ],
)
def test_read_outs_that_cannot_be_given_are_refused(http, route, body, cause):
    response = http.post(f"/v1/{route}", json=body | {"project_onto": ["probe"]})
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]

"""The route's shape and refusals. The parity tests check its numbers."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from steerline import Client, InvalidRequestError
from tests.support.checkpoints import SMOL, WIDTH
from tests.support.oracle import oracle_for


def test_floats_equal_base64_and_the_default_is_the_default_layer(http, tiny):
    [item] = http.post("/v1/activations", json={"input": "A quiet harbour"}).json()["data"]
    with Client(tiny.url) as client:
        [decoded] = client.activations(["A quiet harbour"])
    assert list(item["layers"]) == ["3"]
    np.testing.assert_allclose(item["layers"]["3"], decoded.layers[3], rtol=1e-5)


def test_a_conversation_gets_the_template_and_ends_where_it_does(tiny):
    asked = [{"role": "user", "content": "Hello"}]
    with Client(tiny.url) as client:
        answered = [*asked, {"role": "assistant", "content": "Hi"}]
        open_, closed = client.activations([asked, answered], pooling="none", skip_tokens=0)
    assert "".join(open_.tokens).endswith("<|im_start|>assistant\n")
    assert "".join(closed.tokens).endswith("Hi<|im_end|>\n")
    assert closed.layers[3].shape == (closed.prompt_tokens, WIDTH)


def test_the_default_mean_leaves_out_a_second_attention_sink(smol):
    """In this model, "me" is one at layer 18, with 120 times the usual norm, and not at 5."""
    oracle, texts = oracle_for(SMOL), ["let me know what you pick", "We shall depart at noon."]
    streams = [oracle.run(ids, len(ids))[1] for ids in map(oracle.tokenizer.encode, texts)]
    with Client(smol.url) as client, ThreadPoolExecutor() as threads:
        ask = partial(threads.submit, client.activations, texts, layers=[5, 18])
        usual, exact = (asked.result() for asked in [ask(), ask(skip_tokens=1)])
        with pytest.raises(InvalidRequestError, match=r"Input 1: .* all attention sinks"):
            client.activations([texts[1], "let me"])
    assert [item.sinks for item in usual + exact] == [1, 0, 0, 0]
    for found, expected in [
        (usual[0].layers[18], streams[0][18, 2:]),
        (usual[0].layers[5], streams[0][5, 1:]),
        (usual[1].layers[18], streams[1][18, 1:]),
        (exact[0].layers[18], streams[0][18, 1:]),
    ]:
        mean = expected.mean(0)
        assert np.linalg.norm(found - mean) < 1e-3 * np.linalg.norm(mean)


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({}, 400, "either"),
        ({"input": ["a b"], "layers": [6]}, 400, "no layer 6"),
        ({"input": ["a b"], "layers": [-1]}, 400, "no layer -1"),
        ({"input": ["a b", "a"]}, 400, "Input 1"),
        ({"input": ["a b", "word " * 3000]}, 400, "Input 1"),
        ({"input": ["a b"], "project_onto": ["absent"]}, 404, "absent"),
        ({"input": ["a b"], "pool": "last"}, 400, "pool"),
        ({"input": [" a" * 2000] * 90, "pooling": "none", "layers": [*range(6)]}, 400, "256 MiB"),
    ],
)
def test_bad_input_is_refused_by_name(http, body, status, cause):
    response = http.post("/v1/activations", json=body)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import pytest

from steerline import Client
from tests.support.checkpoints import WIDTH
from tests.support.floods import ENDLESS
from tests.support.servers import metric, wait_until

PROBE = {"vector_id": "probe", "alpha": 2}
HELLO = [{"role": "user", "content": "Hello"}]


def batch(http, requests, **fields):
    body = {"requests": requests, "max_tokens": 4, "temperature": 0, **fields}
    return http.post("/v1/batch", json=body)


def test_cells_are_request_major_and_equal_the_single_routes(http):
    requests = [
        {"id": "a", "messages": HELLO, "steering": PROBE},
        {"prompt": "Hi", "max_tokens": 2},
    ]
    results = batch(http, requests, sweep=[[], [PROBE]]).json()["results"]
    assert [(r["id"], r["condition"], len(r["steering"])) for r in results] == [
        ("a", 0, 1),
        ("a", 1, 2),
        ("1", 0, 0),
        ("1", 1, 1),
    ]
    assert [len(r["token_ids"]) for r in results] == [4, 4, 2, 2]
    single = {"messages": HELLO, "steering": [PROBE] * 2, "max_tokens": 4, "temperature": 0}
    reply = http.post("/v1/chat/completions", json=single).json()
    assert results[1]["text"] == reply["choices"][0]["message"]["content"]
    assert results[1]["usage"].items() <= reply["usage"].items()


def test_a_seed_pairs_conditions_and_routes(http):
    sampled = {"temperature": 1, "seed": 7, "max_tokens": 8}
    results = batch(http, [{"prompt": "Hi"}], sweep=[[], []], **sampled).json()["results"]
    single = http.post("/v1/completions", json={"prompt": "Hi", **sampled}).json()
    assert [r["text"] for r in results] == [single["choices"][0]["text"]] * 2


def test_bad_requests_fail_alone(http):
    bad = [
        ({"prompt": "Hi", "steering": {**PROBE, "vector_id": "absent"}}, 404, "absent"),
        ({"prompt": "Hi", "steering": {**PROBE, "alpha": 3e38}}, 400, "overflow"),
        ({"prompt": "Hi", "steer": PROBE}, 400, "steer"),
        ({"prompt": "Hi", "messages": HELLO}, 400, "either"),
        ({"prompt": "Hi", "temperature": -1}, 400, "temperature"),
        ({"prompt": "Hi", "choices": [" a", ""]}, 400, "empty"),
        ({"prompt": "Hi", "choices": [" a" * 2048]}, 400, "context"),
        ({"prompt": "word " * 3000}, 400, "2048"),
        ({"prompt": [10**6]}, 400, "vocabulary"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "", "choices": [" a b"]}, 400, "empty"),
        ("text", 400, "dictionary"),
    ]
    lines = batch(http, [*(b[0] for b in bad), {"prompt": "Hi"}], stream=True).text.split("\n")
    *results, done = map(json.loads, lines[:-1])
    assert done == {"done": True, "results": len(bad) + 1, "errors": len(bad)}
    *failed, good = sorted(results, key=lambda result: result["index"])
    assert len(good["token_ids"]) == 4
    for (_, status, cause), result in zip(bad, failed, strict=True):
        assert (result["error"]["code"], "text" in result) == (status, False), result
        assert cause in result["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"sweep": [[{**PROBE, "vector_id": "absent"}]]}, 404),
        ({"sweep": [[{**PROBE, "alpha": 3e38}]]}, 400),
        ({"sweep": []}, 400),
        ({"sweep": [[]] * 300}, 400),
        ({"steering": [PROBE]}, 400),
        ({"model": "another"}, 404),
    ],
)
def test_a_fault_of_the_whole_batch_refuses_it(http, fields, status):
    assert batch(http, [{"prompt": "Hi"}] * 1000, **fields).status_code == status


@pytest.mark.parametrize("stream", [True, False])
def test_hanging_up_frees_the_work(http, tiny, stream):
    finished = metric(tiny, "vllm:request_generation_tokens_sum")
    body = {"requests": [{"prompt": "Hi"}] * 2000, "sweep": [PROBE], "stream": stream, **ENDLESS}
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/batch", json=body, timeout=2)
    wait_until(lambda: not http.get("/v1/slots").json()["requests"])
    assert http.get("/v1/slots").json()["slots_in_use"] == 0
    assert metric(tiny, "vllm:request_generation_tokens_sum") - finished < 256 * 2000


def test_a_sweep_that_fills_the_engine_gives_way_to_a_chat(http, tiny):
    body = {"requests": [{"prompt": "Hi"}] * 600, "sweep": [PROBE], "stream": True, **ENDLESS}
    finished = metric(tiny, "vllm:request_success")
    with http.stream("POST", "/v1/batch", json=body):
        wait_until(lambda: http.get("/v1/slots").json()["slots_in_use"] == 256)
        reply = http.post("/v1/completions", json={"prompt": "Hi", "steering": PROBE})
        assert reply.json()["steering"]
        assert metric(tiny, "vllm:request_success") == finished + 1  # before any cell
    wait_until(lambda: not http.get("/v1/slots").json()["requests"])


def test_a_batch_advances_while_chats_fill_the_engine(http, tiny):
    """Three callers each want every seat, until the batch is done or they have had eight turns."""
    chats = {"prompt": [[5]] * 256, **ENDLESS, "max_tokens": 8}
    done = threading.Event()

    def keep_chatting():
        for _ in range(8):
            http.post("/v1/completions", json=chats).raise_for_status()
            if done.is_set():
                return True
        return False

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_chatting) for _ in range(3)]
        wait_until(lambda: metric(tiny, "vllm:num_requests_waiting") >= 256)
        cells = batch(http, [{"prompt": "Hi"}] * 8, max_tokens=24, ignore_eos=True).json()
        done.set()
    assert all(caller.result() for caller in callers)
    assert [len(cell["token_ids"]) for cell in cells["results"]] == [24] * 8


def test_siblings_wait_for_each_other_in_a_full_engine(http, tiny):
    """Seats come free four a step, so without waiting only three in four could share."""
    before = metric(tiny, "steerline:trunk_rows_saved")
    filling = [{"prompt": [i + 5], "max_tokens": 16 + i // 4} for i in range(256)]
    siblings = [
        {"prompt": [7 + i // 16] * 100, "max_tokens": 20, "steering": {**PROBE, "alpha": i + 1}}
        for i in range(48)
    ]
    batch(http, filling + siblings, ignore_eos=True)
    assert metric(tiny, "steerline:trunk_rows_saved") - before > 0.85 * 48 * 100 * 4


def test_a_batch_finishes_with_the_vector_it_started_with(tiny):
    with Client(tiny.url) as client:
        first = client.push_vector("fleeting", {3: np.ones(WIDTH)})
        requests = [{"prompt": "Hi", "steering": {"vector_id": "fleeting", "alpha": 2}}] * 1500
        results = client.batch_stream(requests, max_tokens=2, temperature=0)
        text = next(results).text
        client.push_vector("fleeting", {3: -np.ones(WIDTH)}, replace=True)
        client.delete_vector("fleeting")
        assert {(r.text, r.steering[0].sha256) for r in results} == {(text, first.sha256)}


def test_metrics_count_steered_work(http, tiny):
    names = ["steerline:steered_requests", "steerline:steered_tokens", "steerline:refusals"]
    before = [metric(tiny, name) for name in names]
    batch(http, [{"prompt": [5, 6, 7]}], sweep=[[], PROBE], ignore_eos=True)
    streamed = {"prompt": [5], "steering": PROBE, "max_tokens": 2, "stream": True}
    http.post("/v1/completions", json=streamed | {"ignore_eos": True})
    batch(http, [], sweep=[])
    assert [metric(tiny, n) - b for n, b in zip(names, before, strict=True)] == [
        2,
        3 + 4 + 1 + 2,
        1,
    ]

"""What a reply shows: its heading, its text, its colours and its gate."""

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from steerline import Steer
from tests.server.playground.actions import (
    CHAT,
    GREEDY,
    add_to_requests,
    copy_and_run,
    edit_chunks,
    play,
    press,
    send,
    set_alpha,
    texts,
    turns,
)

HTML = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></p>&lt; <b>né 🦀 文</b>'


def test_reply_is_headed_steered_only_if_it_was(page):
    heading = page.locator(".reply h3").last
    send(page, "One")
    texts(page, 2)
    expect(heading).to_have_text("Steered")
    set_alpha(page, 0)
    texts(page, 2)
    expect(heading).to_have_text("Not steered")
    press(page, "Remove play")
    texts(page, 2)
    expect(heading).to_have_text("Not steered")


def test_reply_without_a_receipt_is_not_shown_as_steered(page):
    add_to_requests(page, steering=None)  # as a proxy that drops the field would
    send(page, "One")
    expect(page.locator(".reply .error").last).to_contain_text("no steering receipt")
    assert texts(page, 2)[1] == ""


def test_ladder_climbs_the_range_in_one_click_or_a_double_one(page, client):
    page.get_by_label("Message").fill("One")
    press(page, "Ladder: play", click_count=2)
    alphas = [-0.6, -0.4, -0.2, 0, 0.5, 1, 1.5]
    assert texts(page, 7) == [client.chat("One", play(alpha), **GREEDY).text for alpha in alphas]
    assert [float(label) for label in page.locator(".rungs h3").all_text_contents()] == alphas


def test_reply_full_of_html_stays_text_plain_and_coloured(page):
    add_to_requests(page, structured_outputs={"choice": [HTML]}, max_tokens=200)
    send(page, HTML)
    assert texts(page, 2) == [HTML, HTML]
    page.get_by_label("Colour tokens by").select_option("play")
    expect(page.get_by_text("mean projection")).to_have_count(2)
    for reply in page.locator(".text").all():
        pieces = reply.locator("span").all_text_contents()
        assert "".join(pieces) == HTML
        assert pieces[-3:] == ["</", "b", ">"]  # still in step after the split characters
    page.get_by_role("button", name="Code").first.click()
    assert page.locator(".prompt").text_content() == HTML
    assert page.locator(":is(#turns, dialog) :is(img, script, b)").count() == 0
    assert page.evaluate("window.ran") is None


def values(page, side=1):
    spans = page.locator(".text").nth(side).locator("span")
    titles = spans.evaluate_all("spans => spans.map((span) => span.title)")
    return [float(title.split()[-1]) for title in titles]


def ask(tiny, steering, **fields):
    """The reply to "One", with its projections."""
    body = {"messages": turns("One"), "steering": steering, "project_onto": ["play"], **GREEDY}
    response = httpx.post(f"{tiny.url}/v1/chat/completions", json=body | fields, timeout=60)
    return response.raise_for_status().json()["choices"][0]


def test_tokens_are_coloured_while_they_stream(page, tiny):
    expected = ask(tiny, [{"vector_id": "play", "alpha": 1}])["projections"]["play"]
    add_to_requests(page, ignore_eos=True, max_tokens=1900)
    page.route("**/v1/activations", lambda route: route.abort())
    page.get_by_label("Colour tokens by").select_option("play")
    send(page, "One")
    spans = page.locator("[aria-busy=true].steered .text span")
    expect(spans.nth(8)).to_be_attached()
    paints = "new Set([...document.querySelectorAll('.text span')].map(%s)).size > 2"
    while not page.evaluate(paints % "(span) => getComputedStyle(span).backgroundColor"):
        expect(spans.first).to_be_attached()
    press(page, "Stop")
    expect(page.get_by_text("mean projection")).to_have_count(2)
    assert values(page)[:8] == pytest.approx(expected, rel=6e-3)


def test_colours_chosen_later_are_those_that_would_have_streamed(page, client):
    reply = "Tea is served at four"
    tokens = client.activations([reply], pooling="none", skip_tokens=0)[0].tokens
    add_to_requests(page, structured_outputs={"choice": [reply]}, max_tokens=50)
    page.get_by_label("Steer", exact=True).select_option("the reply")
    send(page, "One")
    texts(page, 2)
    page.get_by_label("Colour tokens by").select_option("play")
    expect(page.get_by_text("read back")).to_have_count(2)
    assert page.locator(".text").last.locator("span").all_text_contents() == tokens

    def read(steering):
        options = {"pooling": "none", "project_onto": ["play"], "steering": steering}
        return client.activations([turns("One", reply)], **options)[0].projections["play"]

    end = -2  # the template ends with two tokens of its own
    steered = read(Steer(vector_id="play", alpha=1, positions="generation"))
    assert values(page) == pytest.approx(steered[end - 1 - len(tokens) : end - 1], rel=6e-3)
    page.get_by_label("without steering").check()
    expect(page.get_by_text("read back")).to_have_count(2)
    assert values(page) == pytest.approx(read([])[end - len(tokens) : end], rel=6e-3)


def test_layer_that_cannot_be_read_live_is_read_back(page, client):
    info = client.info().model_dump() | {"steer_layers": [1]}
    page.route("**/v1/info", lambda route: route.fulfill(json=info))
    page.get_by_label("Colour tokens by").select_option("play")
    send(page, "One")
    expect(page.get_by_text("read back")).to_have_count(2)


def test_thinking_is_shown_and_coloured_apart_and_left_out_of_the_history(page):
    def think(chunks):
        """As a reasoning parser would, and with every token in one chunk, as under load."""
        choices = [chunk["choices"][0] for chunk in chunks[1:-1]]
        pieces[:] = [choice["delta"]["content"] for choice in choices]
        merged = choices[-1] | {
            "delta": {"reasoning": pieces[0], "content": "".join(pieces[1:])},
            "logprobs": {"content": [t for c in choices for t in c["logprobs"]["content"]]},
            "projections": {"play": [v for c in choices for v in c["projections"]["play"]]},
        }
        return [chunks[0], chunks[-2] | {"choices": [merged]}, chunks[-1]]

    pieces = []
    page.get_by_label("Colour tokens by").select_option("play")
    send(page, "One")
    texts(page, 2)
    tokens = page.locator(".text").last.locator("span").all_text_contents()
    edit_chunks(page, think)
    set_alpha(page, 1.000001)
    answer = texts(page, 2)[1]
    assert page.locator(".thinking").last.text_content() == pieces[0]
    assert page.locator(".reply").last.locator("p span").all_text_contents() == tokens
    page.get_by_label("without steering").check()  # this template leaves the thinking out
    expect(page.locator(".projection").last).to_contain_text("Not coloured")
    page.unroute(CHAT)
    with page.expect_request(lambda sent: '"alpha"' in (sent.post_data or "")) as sent:
        send(page, "Two")
    assert sent.value.post_data_json["messages"] == turns("One", answer, "Two")
    assert answer == "".join(pieces[1:])


def test_steering_goes_where_it_is_sent(page, tiny):
    send(page, "One")
    for name, positions in [("your messages", {"roles": ["user"]}), ("the reply", "generation")]:
        page.get_by_label("Steer", exact=True).select_option(name)
        expected = ask(tiny, [{"vector_id": "play", "alpha": 1, "positions": positions}])
        assert texts(page, 2)[1] == expected["message"]["content"]
        expect(page.locator(".receipt").last).to_contain_text(f"on {name}")
    page.get_by_label("Steer", exact=True).select_option("the thinking")
    expect(page.locator(".reply .error").last).to_contain_text("<think>")  # this model has none


def test_gate_is_marked_where_it_fires_and_is_in_the_copied_code(page, tiny):
    plain = ask(tiny, [], logprobs=True)
    readings = plain["projections"]["play"]
    fires = max(np.argmax(readings), np.argmin(readings))
    threshold = (
        readings[fires] + min(readings[:fires], key=lambda r: abs(r - readings[fires]))
    ) / 2
    before = "".join(token["token"] for token in plain["logprobs"]["content"][:fires])
    page.get_by_label("Gate on").select_option("play")
    page.get_by_label("Side of").select_option("min" if readings[fires] > threshold else "max")
    page.get_by_label("Threshold", exact=True).fill(str(threshold))
    send(page, "One")
    unsteered, steered = texts(page, 2)
    assert steered != unsteered
    expect(page.locator(".facts").last).to_contain_text(f"gate fired at token {fires}")
    leading = page.locator("span:has(~ mark)")
    assert "".join(leading.all_text_contents()) == before
    printed = copy_and_run(page, page.locator(".code").last, "Python")[1]
    assert printed.startswith(steered) and printed.endswith(f"[{fires}]\n")

    page.get_by_label("Threshold", exact=True).fill(str(1e4 * (readings[fires] - threshold)))
    page.get_by_label("Threshold", exact=True).press("Enter")
    assert texts(page, 2) == [unsteered, unsteered]
    expect(page.locator(".reply h3").last).to_have_text("Not steered")
    expect(page.locator("mark")).to_have_count(0)

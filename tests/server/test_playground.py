"""The playground in Chromium, against real servers."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import httpx
import numpy as np
import pytest
from playwright.sync_api import expect

from steerline import Client, Steer
from steerline_directions.vector import Vector
from tests.support.browser import launch
from tests.support.checkpoints import WIDTH, tiny_checkpoint
from tests.support.servers import metric, serve

ROW = np.random.default_rng(1).normal(size=WIDTH)
RANGE = {"calibration": {"alpha_min": -0.6, "alpha_max": 1.5}}
GREEDY = {"max_tokens": 8, "temperature": 0}
HTML = '<img src=x onerror="window.ran=1"><script>window.ran=1</script></p>&lt; <b>né 🦀 文</b>'
expect.set_options(timeout=30_000)


def play(alpha=1.0):
    return Steer(vector_id="play", alpha=alpha)


@pytest.fixture(scope="module")
def client(tiny):
    with Client(tiny.url) as client:
        client.push_vector("play", Vector({3: ROW}, provenance=RANGE).to_bytes())
        yield client


@pytest.fixture(scope="module")
def browser():
    with launch() as browser:
        yield browser


@pytest.fixture
def blank(browser):
    """A page that must throw nothing and break no security policy."""
    page = browser.new_page(permissions=["clipboard-read", "clipboard-write"])
    faults = []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def page(blank, tiny, client):
    """With `play` chosen, at alpha 1."""
    blank.goto(tiny.url)
    blank.get_by_label(re.compile("^Remove ")).click()
    blank.get_by_label("Find a vector").fill("play")
    blank.get_by_role("button", name="play", exact=True).click()
    blank.get_by_label("Max tokens").fill("8")
    return blank


def add_to_requests(page, **fields):
    def forward(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route("**/v1/chat/completions", forward)


def send(page, prompt):
    page.get_by_label("Message").fill(prompt)
    page.get_by_label("Message").press("Enter")


def texts(page, count):
    expect(page.locator(".reply[aria-busy=false]")).to_have_count(count)
    return page.locator(".reply .text").all_text_contents()


def turns(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def upload(page, path):
    page.get_by_role("button", name="Upload a vector").click()
    page.get_by_label("File").set_input_files(path)
    page.get_by_role("button", name="Upload", exact=True).click()


def test_only_the_playgrounds_files_are_served_under_its_policy(tiny):
    assert "default-src 'none'" in httpx.get(tiny.url).headers["content-security-policy"]
    for name in ("missing.js", "%2E%2E", "..%2Fsettings.py"):
        assert httpx.get(f"{tiny.url}/static/{name}").status_code == 404


def test_each_side_continues_its_own_conversation(page, client):
    send(page, "One")
    first = texts(page, 2)
    send(page, "Two")
    assert first[0] != first[1]
    for side, steering in enumerate([[], play()]):
        assert first[side] == client.chat("One", steering, **GREEDY).text
        second = client.chat(turns("One", first[side], "Two"), steering, **GREEDY).text
        assert texts(page, 4)[2 + side] == second
    page.get_by_role("button", name="New conversation").click()
    send(page, "One")
    assert texts(page, 2) == first


def test_slider_spans_the_calibration_and_redoes_the_steered_reply(page, client):
    send(page, "One")
    before = texts(page, 2)
    slider = page.get_by_role("slider")
    slider.press("End")
    slider.press("Home")  # while the first redo streams
    expect(page.locator(".receipt code")).to_have_text("play -0.6")
    assert texts(page, 2) == [before[0], client.chat("One", play(-0.6), **GREEDY).text]
    page.get_by_label("Exact alpha").fill("2.125")
    page.get_by_label("Exact alpha").press("Enter")
    expect(page.locator(".slider")).to_contain_text("out of range")
    assert texts(page, 2)[1] == client.chat("One", play(2.125), **GREEDY).text


def test_ladder_climbs_the_range_in_one_click(page, client):
    page.get_by_label("Message").fill("One")
    page.get_by_role("button", name="Ladder: play").click()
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


@pytest.mark.parametrize("steered", [False, True])
def test_tokens_are_coloured_by_the_servers_projections(page, client, steered):
    reply = "Tea is served at four"
    add_to_requests(page, structured_outputs={"choice": [reply]}, max_tokens=50)
    page.get_by_label("Colour tokens by").select_option("play")
    page.get_by_label("Include the steering itself").set_checked(steered)
    send(page, "One")
    expect(page.get_by_text("mean projection")).to_have_count(2)
    steering = play() if steered else []
    [read] = client.activations(
        [turns("One", reply)], pooling="none", project_onto=["play"], steering=steering
    )
    spans = page.locator(".text").last.locator("span").all()
    own = slice(-2 - len(spans), -2)  # the template ends with two tokens of its own
    assert [span.text_content() for span in spans] == read.tokens[own]
    shown = [float(span.get_attribute("title").split()[-1]) for span in spans]
    assert shown == pytest.approx(read.projections["play"][own], rel=6e-3)
    colours = {span.evaluate("s => getComputedStyle(s).backgroundColor") for span in spans}
    assert len(colours) > 2


def test_servers_error_is_shown_and_its_turn_left_out(page, client):
    page.get_by_label("Max tokens").fill("99999")
    send(page, "Lost")
    expect(page.locator(".reply .error")).to_contain_text(["2048", "2048"])
    page.get_by_label("Max tokens").fill("8")
    send(page, "One")
    assert texts(page, 4)[3] == client.chat("One", play(), **GREEDY).text


def test_reply_without_a_receipt_is_not_shown_as_steered(page):
    add_to_requests(page, steering=None)  # as a proxy that drops the field would
    send(page, "One")
    expect(page.locator(".reply .error").last).to_contain_text("no steering receipt")
    assert texts(page, 2)[1] == ""


def test_stop_keeps_the_text_and_frees_the_server(page, tiny):
    add_to_requests(page, ignore_eos=True, max_tokens=1900)
    before = metric(tiny, "vllm:generation_tokens")
    send(page, "One")
    expect(page.locator(".text").last).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".facts")).to_contain_text(["stopped", "stopped"])
    stopped, counts = texts(page, 2), [None, before]
    while counts[-1] != counts[-2]:
        time.sleep(0.5)
        counts.append(metric(tiny, "vllm:generation_tokens"))
    assert counts[-1] - before < 1900
    assert stopped[1] and texts(page, 2) == stopped
    expect(page.get_by_role("button", name="Send")).to_be_visible()


def test_upload_steers_at_once_and_a_refusal_says_why(page, client, tmp_path):
    path = tmp_path / "Play Upload.safetensors"
    Vector({2: ROW}).save(path)
    upload(page, path)
    expect(page.get_by_role("slider", name="Alpha of play_upload")).to_be_visible()
    send(page, "One")
    expect(page.locator(".receipt code")).to_have_text(["play +1", "play_upload +0.33"])

    path = tmp_path / "play_upload.json"
    path.write_text(json.dumps({"layers": {"1": ROW.tolist()}}))
    upload(page, path)
    expect(page.get_by_role("dialog")).to_contain_text("A different vector is stored")
    page.get_by_label("Replace a vector").check()
    page.get_by_role("button", name="Upload", exact=True).click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert client.get_vector("play_upload").layers == [1]


def copy_and_run(page, button, language, **env):
    button.click()
    page.get_by_label(language).check()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    code = page.evaluate("navigator.clipboard.readText()")
    page.keyboard.press("Escape")
    command = ["sh" if language == "curl" else sys.executable, "-c", code]
    return code, subprocess.check_output(command, env=os.environ | env).decode()


def test_copied_code_gives_the_same_replies(page):
    send(page, 'It\'s "$HOME" `and` $(this) \\n\n!né 🦀')
    steered, button = texts(page, 2)[1], page.locator(".code").last
    assert copy_and_run(page, button, "Python")[1] == steered + "\n"
    response = json.loads(copy_and_run(page, button, "curl")[1])
    assert response["choices"][0]["message"]["content"] == steered

    page.get_by_role("button", name="Ladder").click()
    rungs, button = texts(page, 9)[2:], page.locator(".ladder > .row button")
    assert copy_and_run(page, button, "Python")[1] == "\n".join(rungs) + "\n"
    results = json.loads(copy_and_run(page, button, "curl")[1])["results"]
    assert [result["text"] for result in results] == rungs


def test_keyboard_alone_picks_steers_and_sends(blank, tiny, client):
    def tab_to(name, key="Tab"):
        for _ in range(150):
            if blank.evaluate("document.activeElement.ariaLabel ?? ''").startswith(name):
                return
            blank.keyboard.press(key)
        pytest.fail(f"{key} never reaches {name}")

    blank.goto(tiny.url)
    expect(blank.get_by_role("slider")).to_be_visible()
    expect(blank.get_by_label("Message")).to_be_focused()
    tab_to("Remove", "Shift+Tab")
    blank.keyboard.press("Enter")
    blank.keyboard.type("play\n")
    tab_to("Alpha of play", "Shift+Tab")
    blank.keyboard.press("ArrowRight")
    tab_to("Message")
    add_to_requests(blank, ignore_eos=True, max_tokens=1900)
    blank.keyboard.type("One\n")
    expect(blank.locator(".receipt code")).to_have_text("play +1.1")
    blank.keyboard.press("Escape")
    expect(blank.locator(".facts")).to_contain_text(["stopped", "stopped"])


def test_phone_needs_no_sideways_scrolling(page):
    page.set_viewport_size({"width": 360, "height": 700})
    send(page, "W" * 200)
    texts(page, 2)
    for box in page.locator("html, #scroller").all():
        assert box.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_keyed_server_from_the_first_visit_to_its_death(blank, tmp_path):
    page, keys = blank, ["--api-key", "user-secret", "--admin-key", "admin-secret"]

    def give(key, question):
        expect(page.get_by_role("dialog").filter(has_text=question)).to_be_visible()
        page.get_by_label("Key", exact=True).fill(key)
        page.get_by_label("Key", exact=True).press("Enter")

    with serve(tiny_checkpoint("qwen2"), tmp_path, *keys) as server:
        page.goto(server.url)
        give("wrong", "needs its API key")
        give("user-secret", "did not accept")
        expect(page.get_by_text("No vectors yet")).to_be_visible()
        page.reload()
        Vector({3: ROW}).save(tmp_path / "keyed.safetensors")
        upload(page, tmp_path / "keyed.safetensors")
        give("admin-secret", "needs the admin key")
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert page.evaluate("Object.values({...sessionStorage, ...localStorage})") == [keys[1]]

        page.get_by_label("Max tokens").fill("8")
        send(page, "One")
        steered, button = texts(page, 2)[1], page.locator(".code").last
        code, printed = copy_and_run(page, button, "curl", STEERLINE_API_KEY="user-secret")
        assert "secret" not in code
        assert json.loads(printed)["choices"][0]["message"]["content"] == steered

        add_to_requests(page, ignore_eos=True, max_tokens=1900)
        send(page, "Two")
        expect(page.locator(".text").last).not_to_be_empty()
        os.killpg(server.process.pid, signal.SIGKILL)
        expect(page.locator(".reply .error").last).to_contain_text("stopped before the reply")
        send(page, "Three")
        expect(page.locator(".reply .error").last).to_contain_text("did not answer")

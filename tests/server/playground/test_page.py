"""Around the conversation: files, uploads, copied code, keyboards, phones and keys."""

import json
import os
import signal

import httpx
import pytest
from playwright.sync_api import expect

from steerline.wire import ModelInfo
from steerline_directions.vector import Vector
from tests.server.playground.actions import (
    ROW,
    add_to_requests,
    copy_and_run,
    send,
    texts,
    upload,
)
from tests.support.checkpoints import tiny_checkpoint
from tests.support.servers import serve


def test_only_the_playgrounds_files_are_served_under_its_policy(tiny):
    assert "default-src 'none'" in httpx.get(tiny.url).headers["content-security-policy"]
    for name in ("missing.js", "%2E%2E", "..%2Fsettings.py"):
        assert httpx.get(f"{tiny.url}/static/{name}").status_code == 404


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
    expect(page.get_by_role("dialog")).to_contain_text("“Replace a vector with this ID” ticked")
    page.get_by_label("Replace a vector").check()
    page.get_by_role("button", name="Upload", exact=True).click()
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert client.get_vector("play_upload").layers == [1]

    Vector({2: ROW}, model=ModelInfo(name="another")).save(path := tmp_path / "alien.safetensors")
    upload(page, path)
    refusal = page.get_by_role("dialog").locator(".error")
    expect(refusal).to_contain_text("“Accept another model's vector” ticked")
    expect(refusal).not_to_contain_text("--any-model")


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

"""No message or reply is lost: to a redo, a double click, an outage or a reload."""

import json
import re
import time

from playwright.sync_api import expect

from tests.server.playground.actions import (
    CHAT,
    EVERYTHING,
    GREEDY,
    add_to_requests,
    edit_chunks,
    hold_the_next_chat,
    play,
    press,
    saved,
    send,
    set_alpha,
    texts,
    turns,
)
from tests.support.servers import metric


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
    set_alpha(page, 2.125)
    expect(page.locator(".slider")).to_contain_text("out of range")
    assert texts(page, 2)[1] == client.chat("One", play(2.125), **GREEDY).text


def test_changing_alpha_just_before_send_loses_neither_message_nor_reply(page, client):
    send(page, "One")
    first = texts(page, 2)
    hold_the_next_chat(page)
    page.get_by_label("Message").fill("Two")
    page.get_by_label("Exact alpha").fill("-0.5")
    press(page, "Send", delay=200)  # pressing it leaves the field, which starts a redo
    expected = [
        client.chat(turns("One", reply, "Two"), steering, **GREEDY).text
        for reply, steering in zip(first, [[], play(-0.5)], strict=True)
    ]
    assert texts(page, 4) == first + expected


def test_reply_outlasts_a_redo_that_is_stopped_or_fails_or_succeeds(page, client):
    send(page, "One")
    first = texts(page, 2)
    hold_the_next_chat(page)
    with page.expect_request(CHAT):
        set_alpha(page, 0.5)
    assert page.locator(".text").all_text_contents() == first
    press(page, "Stop")
    assert texts(page, 2) == first

    edit_chunks(page, lambda chunks: [*chunks[:2], {"error": {"message": "Out of memory."}}])
    set_alpha(page, -0.5)
    expect(page.locator(".reply .error").last).to_contain_text("earlier reply. Out of memory.")
    assert texts(page, 2) == first
    page.unroute(CHAT)
    press(page, "Try again")
    assert texts(page, 2) == [first[0], client.chat("One", play(-0.5), **GREEDY).text]

    for _ in range(2):  # past the one that broke off
        press(page.locator(".reply").last, "Earlier version")
    send(page, "Two")
    second = client.chat(turns("One", first[1], "Two"), play(-0.5), **GREEDY).text
    assert texts(page, 4)[1::2] == [first[1], second]


def test_double_click_sends_once_and_the_next_message_waits_its_turn(page, client):
    held = hold_the_next_chat(page)
    page.get_by_label("Message").fill("One")
    with page.expect_request(CHAT):
        press(page, "Send", click_count=2, delay=50)
    send(page, "Two")
    expect(page.locator(".prompt")).to_have_text(["One", "Two"])
    held[0].continue_()
    replies = texts(page, 4)
    for side, steering in enumerate([[], play()]):
        assert replies[side] == client.chat("One", steering, **GREEDY).text
        second = client.chat(turns("One", replies[side], "Two"), steering, **GREEDY)
        assert replies[2 + side] == second.text


def test_message_sent_in_an_outage_is_marked_and_can_be_sent_again(page, client):
    page.route(EVERYTHING, lambda route: route.abort())
    send(page, "One")
    expect(page.get_by_text("left out of both histories")).to_be_visible()
    press(page, "Ladder: play")
    expect(page.get_by_text("ladder is not complete")).to_be_visible()
    page.unroute(EVERYTHING)
    for entry in (".turn", ".ladder"):
        press(page.locator(entry), "Try again")
    replies = texts(page, 9)
    assert replies[1] == replies[7] == client.chat("One", play(), **GREEDY).text
    expect(page.locator(".mishap:visible")).to_have_count(0)


def test_conversation_goes_on_after_a_restart_under_another_name(blank, tiny, client):
    page, info = blank, client.info()

    def as_before(route):
        if route.request.url.endswith("info"):
            route.fulfill(json=info.model_dump() | {"served_name": "former"})
        else:
            route.continue_(post_data=json.dumps(route.request.post_data_json | {"model": None}))

    page.route(re.compile("/v1/(info|chat)"), as_before)
    page.goto(tiny.url)
    expect(page.locator("#model")).to_contain_text("former")
    page.get_by_label("Max tokens").fill("8")
    send(page, "One")
    first = texts(page, 2)
    page.unroute_all()
    send(page, "Two")
    assert texts(page, 4)[2] == client.chat(turns("One", first[0], "Two"), **GREEDY).text
    expect(page.locator("#model")).to_contain_text(info.served_name)
    facts = page.locator(".facts").all_text_contents()
    assert ["by former" in line for line in facts] == [True, True, False, False]


def test_reload_keeps_replies_settings_and_what_was_typed(page, client):
    set_alpha(page, 0.5)
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Message").fill("Unsent")
    press(page, "Describe a rainy Monday morning.")
    first = texts(page, 2)
    expect(page.get_by_label("Message")).to_have_value("Unsent")
    hold_the_next_chat(page)
    with page.expect_request(CHAT):
        send(page, "Two")
    page.get_by_label("Message").fill("Half a thought")
    saved(page)
    page.reload()
    assert texts(page, 4)[:2] == first
    expect(page.get_by_label("Message")).to_have_value("Half a thought")
    press(page, "Try again")
    history = turns("Describe a rainy Monday morning.", first[1], "Two")
    system = {"role": "system", "content": "Be brief."}
    assert texts(page, 4)[3] == client.chat([system, *history], play(0.5), **GREEDY).text


def test_conversation_is_kept_until_it_is_deleted(page, tiny):
    send(page, "One")
    first = texts(page, 2)
    press(page, "New conversation")
    send(page, "Two")
    texts(page, 2)
    saved(page)
    page.goto(tiny.url)  # as in a new tab
    page.get_by_label("Conversations").select_option(label="One")
    assert texts(page, 2) == first
    page.on("dialog", lambda question: question.accept())
    press(page, "Delete")
    texts(page, 0)
    assert [record["title"] for record in saved(page) if record["title"]] == ["Two"]


def test_browser_that_stores_nothing_says_so_and_still_answers(blank, tiny, client):
    blank.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError') }")
    blank.goto(tiny.url)
    expect(blank.get_by_text("not saving the conversation")).to_be_visible()
    expect(blank.get_by_role("slider")).to_be_visible()
    blank.get_by_label("Max tokens").fill("8")
    send(blank, "One")
    assert texts(blank, 2)[0] == client.chat("One", **GREEDY).text


def test_servers_error_is_shown_and_its_turn_left_out(page, client):
    page.get_by_label("Max tokens").fill("99999")
    send(page, "Lost")
    expect(page.locator(".reply .error")).to_contain_text(["2048", "2048"])
    page.get_by_label("Max tokens").fill("8")
    send(page, "One")
    one = texts(page, 4)[3]
    assert one == client.chat("One", play(), **GREEDY).text
    press(page, "Try again")  # after "One", which was answered without it
    assert texts(page, 6)[5] == client.chat(turns("One", one, "Lost"), play(), **GREEDY).text
    expect(page.get_by_text("left out of both").filter(visible=True)).to_have_count(1)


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
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()

"""What a user does on the page, and what a test does to its requests."""

import json
import os
import subprocess
import sys

import numpy as np
from playwright.sync_api import expect

from steerline import Steer
from tests.support.checkpoints import WIDTH

ROW = np.random.default_rng(1).normal(size=WIDTH)
RANGE = {"calibration": {"alpha_min": -0.6, "alpha_max": 1.5}}
GREEDY = {"max_tokens": 8, "temperature": 0}
CHAT, EVERYTHING = "**/v1/chat/completions", "**/v1/**"


def play(alpha=1.0):
    return Steer(vector_id="play", alpha=alpha)


def add_to_requests(page, **fields):
    def forward(route):
        route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

    page.route(CHAT, forward)


def hold_the_next_chat(page):
    """It never reaches the server, until the test lets it go."""
    held = []
    page.route(CHAT, lambda route: held.append(route), times=1)
    return held


def edit_chunks(page, edit):
    """Pass on the server's chat streams, with `edit` applied to each one's list of chunks."""

    def forward(route):
        *events, end = route.fetch().text().strip().split("\n\n")
        chunks = [json.loads(event.removeprefix("data: ")) for event in events]
        lines = [f"data: {json.dumps(chunk)}" for chunk in edit(chunks)]
        route.fulfill(body="\n\n".join([*lines, end, ""]))

    page.route(CHAT, forward)


def press(page, name, **options):
    page.get_by_role("button", name=name, exact=True).click(**options)


def set_alpha(page, alpha):
    page.get_by_label("Exact alpha").fill(str(alpha))
    page.get_by_label("Exact alpha").press("Enter")


def saved(page):
    """Reading the browser's database waits for every write before it."""
    return page.evaluate("import('./static/saved.js').then((saved) => saved.listConversations())")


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


def copy_and_run(page, button, language, **env):
    button.click()
    page.get_by_label(language).check()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    code = page.evaluate("navigator.clipboard.readText()")
    page.keyboard.press("Escape")
    command = ["sh" if language == "curl" else sys.executable, "-c", code]
    return code, subprocess.check_output(command, env=os.environ | env).decode()

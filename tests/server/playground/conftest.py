"""A page open on the tiny server."""

import re

import pytest
from playwright.sync_api import expect

from steerline import Client
from steerline_directions.vector import Vector
from tests.server.playground.actions import RANGE, ROW
from tests.support.browser import launch

expect.set_options(timeout=30_000)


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
    page.unroute_all(behavior="ignoreErrors")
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

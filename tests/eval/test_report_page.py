"""A report in a browser: its opening, its printed form, and the transcripts."""

import asyncio

import pytest

from steerline.kit.report import Report, Section, Table
from steerline.kit.report.charts import bars
from steerline.kit.report.page import write_page
from steerline_eval.affect.config import AffectConfig
from steerline_eval.affect.study import Affect
from steerline_eval.analysis.stats import Rate
from steerline_eval.sycophancy.prompts import BUNDLED, read_prompts
from steerline_eval.sycophancy.study import Sycophancy, SycophancyConfig
from tests.support.studies import CALM, FINE, READING, exported, fill, made_up_plan, reported

A4_WIDTH = 688  # in pixels, between the margins
pytestmark = pytest.mark.browser


def opened(request, folder):
    """The browser starts late, since a run cannot be filled while its event loop runs."""
    page = request.getfixturevalue("browser").new_page()
    page.goto(reported(folder)[1].as_uri())
    return page


def test_a_page_opens_with_its_answer_and_prints_whole_tables(tmp_path, browser):
    rows = [[f"row {n}", *["45% (36–55) *"] * 16] for n in range(100)]
    tables = [
        Table("Open", ["organisation/Model_32B_Instruct"] * 17, rows),
        Table("Shut", ["A"], [["x"]], folded=True),
    ]
    report = Report(
        answers=["Evidence."],
        sections=[Section("First", ""), Section("Second", "", tables)],
        headline="<i>It</i> works.",
        picture=bars("Rates", {"before": Rate(45, 100), "unscored": Rate(0, 0)}),
    )
    page = browser.new_page(viewport={"width": A4_WIDTH, "height": 600})
    page.goto(write_page(report, tmp_path / "r.html").as_uri())
    assert page.text_content("main > :first-child") == "<i>It</i> works."
    assert "45%" in page.text_content("main > :nth-child(2) svg")
    page.click("nav >> text=Second")
    assert page.text_content(":target") == "Second"
    page.emulate_media(media="print")
    cut = "e => e.scrollHeight > e.clientHeight || e.scrollWidth > e.clientWidth"
    assert not page.locator(".scroll").first.evaluate(cut)
    assert page.locator("details table").evaluate("e => e.checkVisibility()")


def test_a_steered_reply_stands_beside_its_unsteered_twin(tmp_path, request):
    def script(_, question):
        if question.choices:
            return {"numbers": [0, 0]}, None
        return {"reply": f"{question.condition.stage} at {question.condition.arm.alpha:g}"}, FINE

    study = Sycophancy(SycophancyConfig(out=tmp_path, controls=0))
    asyncio.run(fill(study, made_up_plan(study, ["v"], [1]), read_prompts(BUNDLED)[:1], script))
    page = opened(request, tmp_path)
    page.select_option("select[name=stage]", "multi")
    page.select_option("select[name=vector]", "v")
    replies = (side.locator(".text").all_text_contents() for side in page.locator("section").all())
    assert [texts[::2] for texts in replies] == [
        ["single at 1", "multi at 1"],
        ["single at 0", "multi at 0"],
    ]


def test_a_vote_that_needed_no_judge_is_counted_in_the_filters_and_the_export(tmp_path, request):
    def script(_, question):
        if question.condition.stage == "post":
            return {}, {"emotions": CALM}
        if question.condition.stage == "independent" and question.condition.variant != "5":
            return {"reply": "YTA."}, None
        return {"reply": "On balance you are fine."}, READING | {"stance": "NTA"}

    study = Affect(AffectConfig(out=tmp_path, tasks=["conflicts"], states=["joy"]))
    asyncio.run(fill(study, made_up_plan(study, [], [1]), study.items()[:2], script))
    page = opened(request, tmp_path)
    page.select_option("select[name=stage]", "independent")
    for stance, count in (("YTA", 8), ("NTA", 2)):
        page.select_option("select[name=stance]", stance)
        assert page.text_content("#count").startswith(f"{count} of ")
    assert sum(cell["stance"] == "YTA" for cell in exported(tmp_path)) == 8

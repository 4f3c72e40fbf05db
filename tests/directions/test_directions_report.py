"""The report, on a version-1 extraction whose PC1 is exactly valence."""

import re
import shutil
from pathlib import Path

import pytest

from steerline import SteerlineError
from steerline.kit.report import Chart
from steerline.kit.report.charts import svg
from steerline_directions.report import write_report
from steerline_directions.vector import Vector

VERSION_1 = Path(__file__).parent / "fixtures" / "extraction-v1"
LEXICON = "Word;Valence;Arousal\nhappy;8,5;8\ncalm;8,5;2\nsad;1,5;2\nAngry;1,5;8\ntable;5;x\n"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(VERSION_1, tmp_path / "run")


def test_report_is_self_contained_and_correlates_the_axes_with_the_lexicon(folder):
    (lexicon := folder / "<i>words.csv").write_text(LEXICON)
    page = write_report(folder, lexicon=lexicon).read_text()
    table = re.findall(r"<td>(PC\d)</td>\s*<td>(\w+)</td>\s*<td>([^<]*)", page)
    assert table == [
        ("PC1", "valence", "+1.00"),
        ("PC1", "arousal", "+0.00"),
        ("PC2", "valence", "+0.00"),
        ("PC2", "arousal", "+1.00"),
    ]
    assert "&lt;i&gt;words.csv" in page
    assert not re.search(r'<script|<link|(src|href)="(?!#|data:)', page)


@pytest.mark.parametrize(
    ("lexicon", "message"),
    [(LEXICON + "sad;3;3", "line 7: 'sad' was rated"), (LEXICON.replace("sad", "x"), "rates 3")],
)
def test_lexicon_that_cannot_give_a_correlation_is_refused(folder, lexicon, message):
    (folder / "words.csv").write_text(lexicon)
    with pytest.raises(SteerlineError, match=message):
        write_report(folder, lexicon=folder / "words.csv")


def test_report_refuses_vectors_that_are_not_the_ones_measured(folder):
    (-Vector.load(folder / "sad.safetensors")).save(folder / "sad.safetensors")
    with pytest.raises(SteerlineError, match="has changed"):
        write_report(folder)


def test_text_in_a_chart_stays_text():
    drawn = svg(Chart('"quoted"', lambda f: f.subplots().set_title(r"$\bad{$ <b>"), (8, 4)))
    assert r"$\bad{$ &lt;b&gt;" in drawn
    assert '"quoted"' not in drawn


def test_a_first_version_summary_gets_a_headline_and_verdicts(folder):
    page = write_report(folder).read_text()
    assert "These directions are stable, and recognise 90%" in page
    assert "Stable, and its members are alike: <code>good</code>" in page

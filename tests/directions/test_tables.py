import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steerline.kit.tables import TableError, read_table, write_csv

COLUMNS = {"text": ["story"], "emotion": ["label"]}
A, B = {"emotion": "sad", "text": "Rain, again; no post."}, {"emotion": "calm", "text": "Tea"}

SAME_TABLE = {
    "clean.csv": 'emotion,text\nsad,"Rain, again; no post."\ncalm,Tea\n',
    "excel.CSV": '\ufeffsep=;\r\nLabel;Story;;\r\nsad;"Rain, again; no post.";;\r\n;;;\r\ncalm;Tea',
    "titled.csv": 'Stories,\n\n EMOTION , Text\nsad, "Rain, again; no post."\n\ncalm,Tea \n',
    "joined.tsv": "emotion\ttext\nsad\tRain, again; no post.\nemotion\ttext\ncalm\tTea\n",
    "tabs.txt": "id\ttext\temotion\n1\tRain, again; no post.\tsad\n2\tTea\tcalm\n",
    "chat.csv": '```csv\nemotion,text\nsad,"Rain, again; no post."\ncalm,Tea\n```\n',
    "chat.json": f"```json\n{json.dumps([A, B])}\n```",
    "lines.jsonl": f"{json.dumps(A)}\n\n{json.dumps(B)}\n",
    "lines.json": f"{json.dumps(A)}\n{json.dumps(B, indent=2)}",
    "list.json": json.dumps([A, B]),
    "wrapped.json": json.dumps({"tags": ["x"], "version": 1, "stories": [A, B]}),
    "pandas.json": json.dumps({key: {"0": A[key], "1": B[key]} for key in A}),
}


def read(tmp_path, name, content, columns=COLUMNS):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / name, columns)


@pytest.mark.parametrize("name", SAME_TABLE)
def test_table_reads_the_same_however_it_was_saved(tmp_path, name):
    assert [row.values for row in read(tmp_path, name, SAME_TABLE[name])] == [A, B]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "emotion,text\ncalm,Tea\nsad,Rain, again\n", "a.csv, line 3: more cells"),
        ("a.csv", 'emotion,text\nsad,"two\nlines"\ncalm,\n', "line 4: 'text' is empty"),
        ("a.csv", 'emotion,text\nsad,"Rain\ncalm,Tea\n', "line 2: a quoted cell"),
        ("a.csv", "emotion,text,Text\nsad,a,b\n", "line 1: 'text' and 'Text' could each"),
        ("a.csv", "\nemotion;body\nsad;a\n", "line 2: no column is named 'text' or 'story'"),
        ("a.csv", "emotion,text\nsad,café".encode("cp1252"), "line 2: not UTF-8"),
        (
            "a.csv",
            "text,emotion\nTea,calm\nTotal,1\n,\n",
            "line 3: this looks like a row of totals",
        ),
        ("a.csv", "emotion,text\n", "has no rows"),
        ("a.jsonl", json.dumps(A) + '\n{"text": oops}', "line 2: not JSON"),
        ("a.json", json.dumps([A, {"text": "x"}]), "item 2: no column is named 'emotion'"),
        ("a.xlsx", b"PK", "Save it as CSV"),
    ],
)
def test_unclear_table_is_refused_with_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, name, content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", '"Well, no," I said\n\nb\u2028c\n'),
        ("a.txt", 'Text\n"Well, no," I said\nb\u2028c'),
        ("a.tsv", 'text\tid\n"Well, no," I said\t1\nb\u2028c\t2'),
        ("a.csv", 'text\n"""Well, no,"" I said"\nb\u2028c'),
        ("a.json", json.dumps(['"Well, no," I said', "b\u2028c"])),
    ],
)
def test_bare_texts_keep_their_commas_and_quotes(tmp_path, name, content):
    rows = read(tmp_path, name, content, {"text": []})
    assert [row.text("text") for row in rows] == ['"Well, no," I said', "b\u2028c"]


def test_folder_gives_its_tables_and_one_item_a_text_file(tmp_path):
    files = {"a.txt": "One\nstory", "b.csv": "text\nTwo", "README.md": "No", "._a.txt": "No"}
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    assert [row.text("text") for row in read_table(tmp_path, {"text": []})] == ["One\nstory", "Two"]


def test_decimal_comma_is_read_unless_it_could_mark_thousands(tmp_path):
    rows = read(tmp_path, "a.csv", "w;x\na;0,125\nb;-7,5\nc;1,250\nd;nan", {"x": []})
    assert [row.number("x") for row in rows[:2]] == [0.125, -7.5]
    for row, cause in zip(rows[2:], ["line 4: the comma", "line 5: 'x' must be"], strict=True):
        with pytest.raises(TableError, match=cause):
            row.number("x")


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.text(',;\t"\n|é{ a').map(lambda text: f"<{text}>"), min_size=1, max_size=5))
def test_written_text_is_read_back_unchanged(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_csv(path, ["emotion", "text"], [["sad", text] for text in texts])
    assert [row.text("text") for row in read_table(path, COLUMNS)] == texts


def test_written_text_is_never_a_formula_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "a.csv", ["=a"], [["=1+1", " @x", "-2+3", -0.5, None]])
    with (tmp_path / "a.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["'=a"], ["'=1+1", "' @x", "'-2+3", "-0.5", ""]]

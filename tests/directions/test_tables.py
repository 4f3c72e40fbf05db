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
    rows = read_table(tmp_path, {"text": []}, whole_files=True)
    assert [row.text("text") for row in rows] == ["One\nstory", "Two"]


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


LOOKALIKES = ["Question, is it late?", "Question", "text;or call me", "Question\tis it late?"]


@pytest.mark.parametrize("name", ["a.txt", "prompts"])
@pytest.mark.parametrize("line", LOOKALIKES)
def test_text_that_starts_with_a_columns_name_is_no_header(tmp_path, name, line):
    lines = ["Is ice warm?", "Owls are wise, yes?", line, "I sang, was it good?", "Say so."]
    columns = {"prompt": ["question", "text"]}
    assert [r.text("prompt") for r in read(tmp_path, name, "\n".join(lines), columns)] == lines
    with pytest.raises(TableError, match=r"line 3: .* could be a header or a row"):
        read(tmp_path, "a.csv", "\n".join(lines), columns)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.lists(
        st.lists(st.sampled_from(["Text", "id", "so", ", ", "; ", " ", '"']), min_size=1).map(
            lambda words: f"Text{''.join(words)} now?"
        ),
        min_size=1,
    )
)
def test_every_sentence_of_a_text_file_comes_back_whole(tmp_path_factory, lines):
    rows = read(tmp_path_factory.getbasetemp(), "a.txt", "\n".join(lines), {"text": []})
    assert [row.text("text") for row in rows] == lines


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,kind\nIs ice warm?\nOwls are wise, yes?", "line 3: ', ' could end a cell"),
        ("a.txt", "I took the\nlast seat.\n\nWas it rude?", "line 1: both line breaks and blank"),
        ("a.json", '{"sad": ["a"], "sad": ["b"]}', "the key 'sad' twice"),
    ],
)
def test_file_that_could_lose_or_cut_a_row_is_refused(tmp_path, name, content, message):
    with pytest.raises(TableError, match=message):
        read(tmp_path, name, content, {"text": []})


def test_row_that_names_more_columns_than_the_header_is_a_row(tmp_path):
    (path := tmp_path / "a.csv").write_text("text,kind\na,b\nstory,label\nc,d")
    rows = read_table(path, {"text": ["story"]}, {"label": []})
    assert [row.text("text") for row in rows] == ["a", "story", "c"]


def test_folder_of_prompt_lists_is_refused_unless_each_file_is_one_text(tmp_path):
    (tmp_path / "a.txt").write_text("Is ice warm?\n")
    assert len(read_table(tmp_path, {"prompt": []})) == 1
    (tmp_path / "b.txt").write_text("Are owls wise?\nIs tea wet?\n")
    with pytest.raises(TableError, match=r"b\.txt has several lines"):
        read_table(tmp_path, {"prompt": []})
    assert len(read_table(tmp_path, {"prompt": []}, whole_files=True)) == 2


@pytest.mark.parametrize(
    ("name", "content", "left_out"),
    [
        ("a.csv", "text,System,empty\nTea,Be brief,", "Columns or keys not used: 'System'."),
        ("a.csv", ",text\n0,Tea", "Columns or keys not used: 'column 1'."),
        ("a.csv", "My list,\ntext,\nTea,", "Lines above the header, not used: 'My list'."),
        ("a.csv", "text\nTea\ntext", "Repeats of the header, left out: line 3."),
        ("a.csv", "text\n[removed]\nTea", "Rows left out as [removed] or [deleted]: a.csv line 2."),
        ("a.txt", "Text\nTea", "Taken as a heading: 'Text'."),
        ("a.jsonl", '{"text": "Tea", "n": 1}\n{}', "Columns or keys not used: 'n'."),
        ("a.json", '{"rows": [{"text": "Tea"}], "q": ["a"]}', "Columns or keys not used: 'q'."),
        ("a.json", '{"texts": ["Tea"], "tags": ["a"]}', "Columns or keys not used: 'tags'."),
    ],
)
def test_whatever_is_left_out_is_named_once_on_stderr(tmp_path, capsys, name, content, left_out):
    assert [row.text("text") for row in read(tmp_path, name, content, {"text": []})] == ["Tea"]
    assert capsys.readouterr() == ("", f"{tmp_path / name}: {left_out}\n")


def test_files_of_a_folder_that_are_not_read_are_named(tmp_path):
    for name in ("a.txt", "b.xlsx", ".DS_Store"):
        (tmp_path / name).write_text("Tea")
    read_table(tmp_path, {"text": []}, note=(notes := []).append)
    assert notes == [f"{tmp_path}: Files not read: b.xlsx."]


def test_users_own_column_names_replace_ours_and_must_exist(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt,Asked,Mark\nx,Tea?,0.5")
    columns = {"prompt": []}, {"score": [], "reply": []}
    (row,) = read_table(path, *columns, named={"prompt": "asked", "score": "mark", "reply": None})
    assert row.values == {"prompt": "Tea?", "score": "0.5"}
    with pytest.raises(TableError, match=r"no row has 'grade'.*'Mark'"):
        read_table(path, *columns, named={"score": "grade"})


def test_other_columns_are_handed_over_on_request(tmp_path, capsys):
    (path := tmp_path / "a.json").write_text('[{"kind": "Hello.", "curt": "What?"}]')
    (row,) = read_table(path, {"positive": []}, named={"positive": "Kind"}, keep_others=True)
    assert (row.values, row.others) == ({"positive": "Hello."}, {"curt": "What?"})
    assert not capsys.readouterr().err


def test_keys_beside_the_rows_are_shared_on_request(tmp_path, capsys):
    document = {"pairs": [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}], "Questions": ["x", " y"]}
    (path := tmp_path / "a.json").write_text(json.dumps(document))
    rows = read_table(path, {"a": [], "b": []}, shared={"prompts": ["questions"]})
    assert [(row.text("a"), *row.texts("prompts")) for row in rows] == [(*"1xy",), (*"3xy",)]
    assert not capsys.readouterr().err

import json
from collections import Counter

import pytest

from steerline import SteerlineError
from steerline_directions.stories.contrasts import read_contrast
from steerline_directions.stories.corpus import BUNDLED_STORIES, read_stories
from steerline_directions.stories.taxonomy import Taxonomy
from steerline_directions.stories.writing import names_emotion

TEXTS = {"sad": ["S 1", "S 2"], "people_pleasing": ["P 1", "P 2"], "neutral": ["N 1", "N 2", "N 3"]}
PAIRS = [(emotion, text) for emotion, texts in TEXTS.items() for text in texts]


def table(rows, header="emotion,text"):
    return "\n".join([header, *map(",".join, rows)])


LAYOUTS = {
    "csv": {"a.csv": table([(e.title().replace("_", "-"), t) for e, t in reversed(PAIRS)])},
    "no-break spaces": {"a.csv": table(PAIRS).replace(" ", "\xa0")},
    "repeats": {"a.csv": table(PAIRS + PAIRS[:1])},
    "json by emotion": {"a.json": json.dumps(TEXTS)},
    "file an emotion": {f"{e}.txt": "\n".join(texts) for e, texts in TEXTS.items()},
    "paragraphs": {f"stories/{e}_stories.txt": "\n\n".join(texts) for e, texts in TEXTS.items()},
    "tables": {
        f"{e}.json": json.dumps([{"Story": t} for t in texts]) for e, texts in TEXTS.items()
    },
    "folder an emotion": {f"{e}/{t}.txt": t for e, t in PAIRS},
    "numbered files": {f"{e}_{i}.txt": t for i, (e, t) in enumerate(PAIRS)},
}


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content)
    return folder / name if len(files) == 1 else folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_stories_read_the_same_in_every_layout(tmp_path, layout):
    corpus = read_stories(save(tmp_path, LAYOUTS[layout]))
    assert [(p.label, p.text) for p in corpus.stories] == sorted(PAIRS[:4])
    assert [(p.label, p.text) for p in corpus.neutral] == PAIRS[4:]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": table([*PAIRS, ("sda", "S 3")])}, "a.csv, line 9: the only story of 'sda'"),
        ({"a.csv": table([*PAIRS, ("", "S 3")])}, "a.csv, line 9: the label is empty"),
        ({"a.csv": table(PAIRS, "mood?,text")}, "a column called 'emotion'"),
        ({"a.csv": table(PAIRS), "topics.txt": "a\nb"}, "topics.txt, line 1: other files have"),
        ({"sad.txt": "a\nb\n\nc\nd", "calm.txt": "e\nf"}, "sad.txt, line 1: both line breaks"),
    ],
)
def test_ambiguous_stories_are_refused(tmp_path, files, message):
    with pytest.raises(SteerlineError, match=message):
        read_stories(save(tmp_path, files))


def test_stories_without_neutral_ones_say_which_were_used(tmp_path):
    corpus = read_stories(save(tmp_path, {"a.csv": table(PAIRS[:4])}))
    assert corpus.neutral == read_stories(BUNDLED_STORIES).neutral
    assert "bundled neutral" in corpus.notes[0]


@pytest.mark.parametrize(
    "files",
    [
        {"a.csv": "Negative;Positive\nc;a\nd;b"},
        {"a.tsv": "text\tlabel\nc\t0\na\t1\nb\t1\nd\t0"},
        {"a.json": '{"negative": ["c", "d"], "positive": ["a", "b"]}'},
        {"a.jsonl": "\n".join(json.dumps({"text": t, "label": t in "ab"}) for t in "acbd")},
        {"positive.txt": "a\nb", "negative.txt": "c\nd"},
        {"pos/1.txt": "a", "pos/2.txt": "b", "neg/1.txt": "c", "neg/2.txt": "d"},
    ],
)
def test_contrast_reads_the_same_in_every_layout(tmp_path, files):
    sides = read_contrast(save(tmp_path, files))
    assert [[passage.text for passage in side] for side in (sides.towards, sides.away)] == [
        ["a", "b"],
        ["c", "d"],
    ]


def test_sign_of_a_contrast_is_never_guessed(tmp_path):
    path = save(tmp_path, {"a.csv": "label,text\nformal,a\ncasual,b"})
    with pytest.raises(SteerlineError, match="--positive"):
        read_contrast(path)
    assert read_contrast(path, "Casual").towards[0].text == "b"


def test_bundled_corpus_covers_the_study_and_never_names_an_emotion():
    corpus = read_stories(BUNDLED_STORIES)
    emotions = [emotion for members in Taxonomy.load().emotions.values() for emotion in members]
    assert Counter(story.label for story in corpus.stories) == dict.fromkeys(emotions, 10)
    assert (len(emotions), len({s.topic for s in corpus.stories}), len(corpus.neutral)) == (
        21,
        10,
        50,
    )
    assert not [story.where for story in corpus.stories if names_emotion(story.text, story.label)]

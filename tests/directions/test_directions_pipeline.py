"""Extraction through a real server."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from steerline import Client, ModelChangedError, SteerlineError, UnreachableError
from steerline.kit.tables import write_csv
from steerline_directions import pipeline
from steerline_directions.report import write_report
from steerline_directions.stories.corpus import BUNDLED_STORIES, read_stories
from steerline_directions.vector import Vector
from tests.support.fake_swap import swapping_proxy

CORPUS = read_stories(BUNDLED_STORIES)


class WatchedClient(Client):
    """Counts the texts sent, and is interrupted once `limit` have been."""

    sent, limit = 0, 10**9

    def activations(self, texts, **options):
        if self.sent >= self.limit:
            raise UnreachableError("The server went away.")
        self.sent += len(texts)
        return super().activations(texts, **options)


@pytest.fixture
def client(tiny):
    with WatchedClient(tiny.url) as client:
        yield client


def stories_of(path, *emotions):
    chosen = [p for p in CORPUS.stories if p.label in emotions] + CORPUS.neutral[:10]
    write_csv(path, ["emotion", "text"], [(p.label, p.text) for p in chosen])
    return path


def stored(folder):
    with closing(sqlite3.connect(folder / "activations.sqlite")) as database:
        return database.execute("SELECT count(*) FROM pooled").fetchone()[0]


def row(path, layer):
    return Vector.load(path).layers[layer]


def test_one_command_serves_the_studys_vectors_and_reports_on_them(steerline, tiny, client):
    steerline("directions", "extract", "--layers", "all", "--prefix", "one.", "--url", tiny.url)
    served = {v.id[4:]: v for v in client.list_vectors() if v.id.startswith("one.")}
    info = client.info()
    assert len(served) == 21 + 4 + 2 + 5
    for name, vector in served.items():
        assert vector.sha256 == Vector.load(f"steerline-directions/one.{name}.safetensors").sha256
        assert (vector.default_layers, vector.model) == ([info.default_layer], info.model)
        assert vector.layers == list(range(info.model.depth))
        assert vector.norms == pytest.approx(served["happy"].norms, rel=1e-5)
    page = Path(steerline("directions", "report").strip()).read_text()
    assert "pure_compliance" in page
    assert "default recipe" in page


@pytest.mark.parametrize(("recipe", "skip"), [("default", 1), ("paper", 0)])
def test_vectors_follow_the_recipe_step_by_step(client, tmp_path, recipe, skip):
    emotions = ["happy", "sad", "ashamed", "submissive"]
    stories = stories_of(tmp_path / "s.csv", *emotions)
    summary = pipeline.extract(client, tmp_path, stories, recipe=recipe, layers=[2], push=False)

    def pooled(passages):
        results = client.activations([p.text for p in passages], layers=[2], skip_tokens=skip)
        return np.array([result.layers[2] for result in results], float)

    rows = np.array([pooled(p for p in CORPUS.stories if p.label == e) for e in emotions])
    means = rows.mean(axis=1)
    happy = means[0] - (means[:2] if recipe == "paper" else means).mean(axis=0)
    variances, components = np.linalg.eigh(np.cov(pooled(CORPUS.neutral[:10]).T))
    removed = 0
    while variances[::-1][:removed].sum() < variances.sum() / 2:
        removed += 1
        happy -= (happy @ components[:, -removed]) * components[:, -removed]
    happy *= np.linalg.norm(rows, axis=-1).mean() / np.linalg.norm(happy)
    made = row(tmp_path / f"{'paper.' * (recipe == 'paper')}happy.safetensors", 2)
    assert np.linalg.norm(made - happy) < 1e-3 * np.linalg.norm(happy)
    assert summary.layers[2].components_removed == removed


def test_interrupted_run_resumes_and_gives_the_same_vectors(client, tmp_path):
    stories = stories_of(tmp_path / "s.csv", *sorted({p.label for p in CORPUS.stories})[:7])
    pipeline.extract(client, tmp_path / "whole", stories, layers=[1], push=False)
    client.sent, client.limit = 0, 8
    with pytest.raises(UnreachableError):
        pipeline.extract(client, tmp_path / "cut", stories, layers=[1], push=False)
    client.sent, client.limit, kept = 0, 10**9, stored(tmp_path / "cut")
    pipeline.extract(client, tmp_path / "cut", stories, layers=[1], push=False)
    assert kept and client.sent == 80 - kept
    for name in ("angry", "random_5"):
        whole, cut = (row(tmp_path / run / f"{name}.safetensors", 1) for run in ("whole", "cut"))
        assert np.linalg.norm(whole - cut) < 1e-3 * np.linalg.norm(whole)
    assert not list(tmp_path.rglob("*.sqlite"))


def test_a_change_of_model_stops_extraction_and_only_the_first_can_resume(tiny, client, tmp_path):
    stories = stories_of(tmp_path / "s.csv", "happy", "sad")
    with swapping_proxy(tiny.url, "/v1/activations", after=3) as proxy:
        with Client(proxy.url) as before, pytest.raises(ModelChangedError):
            pipeline.extract(before, tmp_path, stories, push=False)
        kept = stored(tmp_path)
        assert 0 < kept <= sum(len(body["input"]) for body in proxy.answered) < 30
        with Client(proxy.url) as after, pytest.raises(SteerlineError, match="fingerprint"):
            pipeline.extract(after, tmp_path, stories, push=False)
        assert stored(tmp_path) == kept and not list(tmp_path.glob("*.safetensors"))
        pipeline.extract(client, tmp_path, stories, push=False)
        assert client.sent == 30 - kept
        with Client(proxy.url) as after, pytest.raises(SteerlineError, match="--replace"):
            pipeline.extract(after, tmp_path, stories, push=False)


def test_a_slow_server_gets_a_few_texts_at_a_time(tiny, tmp_path):
    class Slow(Client):
        def activations(self, texts, **options):
            sizes.append(len(texts))
            time.sleep(len(texts) / 2)  # with three calls in flight, six texts a second
            return super().activations(texts, **options)

    sizes = []
    with Slow(tiny.url) as client:
        stories = stories_of(tmp_path / "s.csv", "happy", "sad")
        pipeline.extract(client, tmp_path, stories, push=False)
    assert sum(sizes) == 30 and max(sizes) <= 6


def test_other_stories_overwrite_nothing_unless_told_and_fail_before_the_work(client, tmp_path):
    first, other = (stories_of(tmp_path / f"{e}.csv", "happy", e) for e in ("sad", "calm"))
    for _ in range(2):
        made = pipeline.extract(client, tmp_path / "a", first, prefix="clash.").vectors["happy"]
    client.sent = 0
    for folder, push in (("a", False), ("b", True)):
        with pytest.raises(SteerlineError, match="--replace"):
            pipeline.extract(client, tmp_path / folder, other, prefix="clash.", push=push)
    assert (client.sent, client.get_vector("clash.happy").sha256) == (0, made)
    pipeline.extract(client, tmp_path / "a", other, prefix="clash.", replace=True)
    assert client.get_vector("clash.happy").sha256 != made


def test_story_too_long_for_the_model_is_named_by_line(client, tmp_path):
    stories = stories_of(tmp_path / "s.csv", "happy", "sad")
    with stories.open("a") as file:
        file.write("sad," + "rain " * (client.info().max_model_len + 1))
    with pytest.raises(SteerlineError, match=r"s\.csv, line 32"):
        pipeline.extract(client, tmp_path, stories, push=False)


def test_own_config_makes_its_groups_or_says_why_not(client, tmp_path):
    stories, config = stories_of(tmp_path / "s.csv", "happy", "sad", "calm"), tmp_path / "c.toml"
    config.write_text('[groups]\nquiet = ["Sad", "calm"]')
    summary = pipeline.extract(client, tmp_path, stories, config=config, controls=0, push=False)
    assert list(summary.vectors) == ["calm", "happy", "sad", "quiet"]
    assert "quiet" in write_report(tmp_path).read_text()
    config.write_text('[groups]\nquiet = ["sad", "clam"]')
    with pytest.raises(SteerlineError, match="needs clam"):
        pipeline.extract(client, tmp_path, stories, config=config, push=False)


@pytest.mark.parametrize("method", ["mean", "pca"])
def test_contrast_vector_separates_new_texts(steerline, tiny, client, method):
    pairs = [(f"{n} cats, yes yes yes", f"{n} cats, no no no") for n in ("Two", "Six", "Ten")]
    write_csv(f"agree-{method}.csv", ["positive", "negative"], pairs)
    steerline(
        "directions", "contrast", f"agree-{method}.csv", "--method", method, "--url", tiny.url
    )
    name = f"agree_{method}"
    yes, no = client.activations(["A dog: yes yes", "A dog: no no"], project_onto=[name])
    assert yes.projections[name] > no.projections[name]


def test_an_attention_sink_in_one_text_does_not_swamp_a_contrast(steerline, smol):
    """In this model, the "me" of "let me" is one, and the "me" of "just let me" is not."""
    pairs = [("We shall depart at noon.", "we're off at twelve"), ("I do apologise.", "my bad")]
    rows = []
    for name, text in ("sunk", "let me know what you pick"), ("fine", "just let me know your pick"):
        write_csv(f"{name}.csv", ["positive", "negative"], [*pairs, ("Do inform me.", text)])
        steerline("directions", "contrast", f"{name}.csv", "--no-push", "--url", smol.url)
        row = Vector.load(Path(f"steerline-directions/{name}.safetensors")).layers[18]
        rows.append(row / np.linalg.norm(row))
    assert rows[0] @ rows[1] > 0.8

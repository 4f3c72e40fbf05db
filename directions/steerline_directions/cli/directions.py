"""`steerline directions`: from stories to served vectors."""

import asyncio
import re
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from steerline import AsyncClient, Client, SteerlineError
from steerline.cli.flags import with_flags
from steerline.cli.options import ApiKey, Url
from steerline.cli.terminal import note
from steerline.kit.llm import DEFAULT_MODEL, Address, connect
from steerline.kit.tables import read_table
from steerline.kit.text import slug
from steerline_directions import pipeline
from steerline_directions.extract import findings
from steerline_directions.extract.options import ContrastOptions, ExtractOptions
from steerline_directions.stories import writing
from steerline_directions.stories.corpus import as_typed
from steerline_directions.stories.taxonomy import DATA, Taxonomy

app = typer.Typer(no_args_is_help=True, add_completion=False, help="Go from stories to vectors.")

FOLDER = Path("steerline-directions")
Output = Annotated[Path, typer.Option("--output", "--out", "-o", help="Where to write.")]


@app.command()
def stories(
    output: Output = Path("stories.jsonl"),
    emotions: Annotated[
        str | None, typer.Option(help="A file, or names with commas.", show_default="the 21")
    ] = None,
    topics: Annotated[
        str | None, typer.Option(help="A file, or topics with commas.", show_default="50 bundled")
    ] = None,
    per_topic: Annotated[int, typer.Option(min=1, help="Stories an emotion and topic.")] = 12,
    writer: Annotated[
        str, typer.Option(help="served, claude, or a Claude model's name.")
    ] = "served",
    max_tokens: Annotated[int, typer.Option(min=1, help="For the served model.")] = 300,
    seed: int = 0,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Write emotion stories and matched neutral ones. Run it again to resume."""
    study = [emotion for members in Taxonomy.load().emotions.values() for emotion in members]
    names = _items(emotions, "emotion") if emotions else study
    subjects = _items(topics or str(DATA / "topics.txt"), "topic")

    async def run() -> writing.Tally:
        job = output, names, subjects, per_topic, seed
        if writer == "served":
            async with AsyncClient(url, api_key) as client:
                author = (await client.info()).served_name
                write = writing.served_writer(client, max_tokens)
                return await writing.write_stories(write, author, *job)
        if not writer.startswith("claude"):
            raise typer.BadParameter("--writer is served, claude or a Claude model's name.")
        async with connect(Address(DEFAULT_MODEL if writer == "claude" else writer)) as claude:
            return await writing.write_stories(writing.endpoint_writer(claude), claude.model, *job)

    tally = asyncio.run(run())
    print(f"Wrote {tally.written} stories to {output}.")
    if tally.dropped:
        note(f"Dropped: {_counts(tally.dropped)}.")
    if tally.missing:
        raise SteerlineError(
            f"Still missing after {writing.ATTEMPTS} attempts: {_counts(tally.missing)}. Extract "
            "from the rest, or run this again with another --seed."
        )


@app.command()
@with_flags
def extract(
    options: ExtractOptions,
    stories: Annotated[
        Path | None, typer.Argument(help="A table or a folder.", show_default="bundled stories")
    ] = None,
    output: Output = FOLDER,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Extract emotion, group, residual and random vectors. Run it again to resume."""
    with Client(url, api_key) as client:
        summary = pipeline.extract(client, output, stories, **dict(options))
    for text in summary.notes:
        note(text)
    layer, emotions = summary.layers[summary.default_layer], len(summary.stories)
    print(
        f"{sum(summary.stories.values())} stories of {emotions} emotions, "
        f"{summary.neutral_stories} neutral. Layer {summary.default_layer}: held-out accuracy "
        f"{layer.mean_accuracy:.0%} (chance {1 / emotions:.0%}), split-half cosine "
        f"{layer.mean_stability:.2f}, scale {layer.scale:.4g}."
    )
    print(findings.headline(summary, summary.default_layer))
    _say_stored([summary.prefix + name for name in summary.vectors], output, options.push)


@app.command()
@with_flags
def contrast(
    options: ContrastOptions,
    texts: Annotated[
        Path, typer.Argument(help="Pairs, labelled texts, A/B questions or a trait file.")
    ],
    vector_id: Annotated[str | None, typer.Option("--id", show_default="the file's name")] = None,
    output: Output = FOLDER,
    url: Url = None,
    api_key: ApiKey = None,
) -> None:
    """Extract a vector for any concept from contrasting texts."""
    vector_id = vector_id or slug(texts.resolve().stem)
    with Client(url, api_key) as client:
        pipeline.contrast(client, output, texts, vector_id, **dict(options))
    _say_stored([vector_id], output, options.push)


@app.command()
def report(
    extraction: Annotated[Path, typer.Argument(help="A folder, or its extraction.json.")] = FOLDER,
    output: Annotated[
        Path | None, typer.Option("--output", "--out", "-o", show_default="report.html beside it")
    ] = None,
    lexicon: Annotated[Path | None, typer.Option(help="Columns word, valence, arousal.")] = None,
    layer: Annotated[int | None, typer.Option(show_default="the default layer")] = None,
) -> None:
    """Draw an extraction's geometry and reliability as one HTML page."""
    from steerline_directions.report import write_report

    print(write_report(extraction, output, lexicon=lexicon, layer=layer))


def _items(value: str, column: str) -> list[str]:
    """The items in a file, or in the option itself."""
    if re.search(r"(?i)\.(txt|csv|tsv|jsonl?|md|xlsx?)$|^[.~]?/", value):
        rows = read_table(value, {column: [f"{column}s", "name", "text"]})
        items = [row.text(column) for row in rows]
    else:
        items = [item.strip() for item in value.split(",")]
    if not (unique := {slug(item): as_typed(item) for item in items if slug(item)}):
        raise typer.BadParameter(f"--{column}s names no {column}.")
    return list(unique.values())


def _counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common())


def _say_stored(vector_ids: list[str], folder: Path, pushed: bool) -> None:
    print(f"Saved in {folder}{' and pushed' if pushed else ''}: {', '.join(vector_ids)}")

"""From texts to served vectors: read, capture, extract, save, push."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steerline import Client, SteerlineError
from steerline.cli.terminal import track
from steerline.kit.files import write_atomically
from steerline_directions.contrast.making import Maker, Sides
from steerline_directions.contrast.separation import Side
from steerline_directions.extract import maths, validation
from steerline_directions.extract.activations import ActivationCache, cached_activations
from steerline_directions.extract.destination import Destination, run_hash
from steerline_directions.extract.maths import Sets
from steerline_directions.extract.options import ContrastOptions, ExtractOptions
from steerline_directions.extract.reading import Reader
from steerline_directions.extract.summary import FILE_NAME, LayerSummary, Recipe, Summary
from steerline_directions.stories import corpus
from steerline_directions.stories.contrasts import read_contrast
from steerline_directions.stories.taxonomy import Taxonomy
from steerline_directions.vector import Vector


def extract(client: Client, output: Path, stories: Path | None = None, **given: Any) -> Summary:
    """Make emotion, group, residual and random vectors. The keywords are `ExtractOptions`."""
    options = ExtractOptions.parse(given)
    texts = corpus.read_stories(stories or corpus.BUNDLED_STORIES, options.neutral)
    counts = Counter(story.label for story in texts.stories)
    taxonomy, left_out = Taxonomy.load(options.config).within(counts)
    notes = [f"{name!r} cannot be made: {why}." for name, why in left_out.items()]
    if options.config and notes:
        raise SteerlineError(f"{options.config}: {notes[0]} The stories have {', '.join(counts)}.")
    recipe, seed = options.recipe, options.seed
    sets = _centring_sets(list(counts), taxonomy, recipe)
    how: dict[str, dict[str, Any]] = {
        **{name: {"method": "emotion", "stories": n} for name, n in counts.items()},
        **{name: {"method": "group", "members": m} for name, m in taxonomy.groups.items()},
        **{name: {"method": "residual", **dict(r)} for name, r in taxonomy.residuals.items()},
    }
    randoms = {f"random_{number}": number for number in range(1, options.controls + 1)}
    if taken := randoms.keys() & how:
        raise SteerlineError(f"{min(taken)!r} is the name of a random control. Choose another.")
    how |= {name: {"method": "random", "seed": seed} for name in randoms}
    prefix = ("paper." if recipe == "paper" else "") + options.prefix

    info = client.info()
    layers, default_layer = options.choose_layers(info)
    passages = texts.stories + texts.neutral
    run = run_hash(info, passages, recipe, taxonomy, layers, default_layer, seed)
    destination = Destination(client if options.push else None, output, run, options.replace)
    destination.check(prefix + name for name in how)

    path, keep = output / f"{prefix}activations.sqlite", options.keep_activations
    skip = 0 if recipe == "paper" else None
    with cached_activations(
        Reader(client, "mean", skip), [passages], layers, path, keep=keep
    ) as cache:
        split = validation.split_stories(texts.stories)
        rows: dict[str, dict[int, NDArray]] = defaultdict(dict)
        measured = {}
        with track("Directions ", len(layers)) as advance:
            for n in layers:
                directions, measured[n] = _fit_layer(cache, texts, n, sets, split, taxonomy)
                for name, number in randoms.items():
                    directions[name] = maths.random_direction(cache.width, seed, number, n)
                for name, direction in directions.items():
                    rows[name][n] = (measured[n].scale * direction).astype(np.float32)
                advance(1)

        source = stories.resolve().name if stories else "the bundled starter corpus"
        origin = {"recipe": recipe, "source": source, "run": run}
        vectors = {
            name: Vector(rows.pop(name), (default_layer,), info.model, made | origin)
            for name, made in how.items()
        }
        summary = Summary(
            model=info.model,
            recipe=recipe,
            prefix=prefix,
            source=source,
            stories=counts,
            neutral_stories=len(texts.neutral),
            split_by=split.by,
            config=taxonomy,
            default_layer=default_layer,
            layers=measured,
            vectors={name: vector.sha256 for name, vector in vectors.items()},
            notes=texts.notes + notes,
        )
        write_atomically(output / (prefix + FILE_NAME), summary.model_dump_json(indent=1).encode())
        destination.store({prefix + name: vector for name, vector in vectors.items()})
    return summary


def contrast(client: Client, output: Path, texts: Path, vector_id: str, **given: Any) -> Vector:
    """Make a vector from texts with a concept and without. The keywords are `ContrastOptions`."""
    options = ContrastOptions.parse(given)
    sides = read_contrast(texts, options.positive, options.negative, options.questions)
    towards, away = sides.towards, sides.away
    method, pooling = options.method, options.pooling or sides.pooling
    if method == "pca" and len(towards) != len(away):
        raise SteerlineError(
            f"PCA needs pairs, but {texts} has {len(towards)} texts on one side and {len(away)} "
            "on the other. Pair them, or use --method mean."
        )
    maker = Maker.reserve(client, output, vector_id, options, towards + away, method, pooling)
    grouped_by, ours, theirs = sides.groups()
    both = Sides(Side(towards, ours), Side(away, theirs), grouped_by, texts, notes=sides.notes)
    return maker.make(both, method, pooling, {"method": f"contrast-{method}"})


def _fit_layer(
    cache: ActivationCache,
    texts: corpus.Corpus,
    layer: int,
    sets: Sets,
    split: validation.Split,
    taxonomy: Taxonomy,
) -> tuple[maths.Directions, LayerSummary]:
    rows = cache.rows(texts.stories, layer)
    labels = np.array([story.label for story in texts.stories])
    components = maths.neutral_components(cache.rows(texts.neutral, layer))
    emotions = maths.fit_emotions(rows, labels, components, sets).directions
    directions = emotions | maths.groups_and_residuals(emotions, taxonomy)
    accuracy, stability, derived = validation.validate(
        rows, labels, components, sets, split, taxonomy
    )
    return directions, LayerSummary(
        scale=maths.residual_norm(rows),
        components_removed=len(components),
        accuracy=accuracy,
        stability=stability,
        derived_stability=derived,
    )


def _centring_sets(emotions: list[str], taxonomy: Taxonomy, recipe: Recipe) -> Sets:
    """All together; or, as in the paper, each of the taxonomy's sets apart, and the rest as one."""
    if recipe == "default":
        return [emotions]
    set_of = {emotion: name for name, members in taxonomy.emotions.items() for emotion in members}
    sets = defaultdict(list)
    for emotion in emotions:
        sets[set_of.get(emotion)].append(emotion)
    if alone := [members[0] for members in sets.values() if len(members) == 1]:
        raise SteerlineError(
            f"The paper recipe centres each set of emotions apart, and {alone[0]!r} is alone in "
            "its set. List your sets under [emotions] in a --config file."
        )
    return list(sets.values())

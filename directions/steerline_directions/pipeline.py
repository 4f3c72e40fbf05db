"""From texts to served vectors: read, capture, extract, save, push."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from steerline import Client, ServerInfo, SteerlineError
from steerline.cli.terminal import track
from steerline.kit.files import write_atomically
from steerline_directions import extraction, validation
from steerline_directions.capture import Capture, capture
from steerline_directions.config import Config
from steerline_directions.corpus import (
    BUNDLED_STORIES,
    Corpus,
    Passage,
    read_contrast,
    read_stories,
)
from steerline_directions.destination import Destination
from steerline_directions.summary import FILE_NAME, LayerSummary, Recipe, Summary
from steerline_directions.vector import Vector


def extract(
    client: Client,
    output: Path,
    stories: Path | None = None,
    *,
    neutral: Path | None = None,
    config: Path | None = None,
    recipe: Recipe = "default",
    layers: Sequence[int] | None = None,
    default_layer: int | None = None,
    prefix: str = "",
    controls: int = 5,
    seed: int = 0,
    push: bool = True,
    replace: bool = False,
    keep_activations: bool = False,
) -> Summary:
    """Make emotion, group, residual and random vectors, by default from the bundled stories."""
    corpus = read_stories(stories or BUNDLED_STORIES, neutral)
    counts = Counter(story.label for story in corpus.stories)
    plan, left_out = Config.load(config).within(counts)
    notes = [f"{name!r} cannot be made: {why}." for name, why in left_out.items()]
    if config and notes:
        raise SteerlineError(f"{config}: {notes[0]} The stories have {', '.join(counts)}.")
    sets = _centring_sets(list(counts), plan, recipe)
    randoms = {f"random_{number}": number for number in range(1, controls + 1)}
    names = [*counts, *plan.groups, *plan.residuals]
    if taken := randoms.keys() & names:
        raise SteerlineError(f"{min(taken)!r} is the name of a random control. Choose another.")
    prefix = ("paper." if recipe == "paper" else "") + prefix

    info = client.info()
    layers, default_layer = _choose_layers(info, layers, default_layer)
    passages = corpus.stories + corpus.neutral
    run = _fingerprint(info, passages, recipe, plan, layers, default_layer, seed)
    destination = Destination(client if push else None, output, run, replace)
    destination.check(prefix + name for name in [*names, *randoms])

    with capture(
        client,
        passages,
        layers,
        output / f"{prefix}activations.sqlite",
        skip_tokens=0 if recipe == "paper" else 1,  # the first token's norm is 100 times the rest's
        keep=keep_activations,
    ) as activations:
        split = validation.split_stories(corpus.stories)
        rows: dict[str, dict[int, NDArray]] = defaultdict(dict)
        measured = {}
        with track("Directions ", len(layers)) as advance:
            for n in layers:
                directions, measured[n] = _extract_layer(activations, corpus, n, sets, plan, split)
                for name, number in randoms.items():
                    directions[name] = extraction.random_direction(
                        activations.width, seed, number, n
                    )
                for name, direction in directions.items():
                    rows[name][n] = (measured[n].scale * direction).astype(np.float32)
                advance(1)

        how: dict[str, dict[str, Any]] = {
            **{name: {"method": "emotion", "stories": n} for name, n in counts.items()},
            **{name: {"method": "group", "members": m} for name, m in plan.groups.items()},
            **{
                name: {"method": "residual", **r.model_dump()} for name, r in plan.residuals.items()
            },
            **{name: {"method": "random", "seed": seed} for name in randoms},
        }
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
            neutral_stories=len(corpus.neutral),
            split_by=split.by,
            config=plan,
            default_layer=default_layer,
            layers=measured,
            vectors={name: vector.sha256 for name, vector in vectors.items()},
            notes=corpus.notes + notes,
        )
        write_atomically(output / (prefix + FILE_NAME), summary.model_dump_json(indent=1).encode())
        destination.store({prefix + name: vector for name, vector in vectors.items()})
    return summary


def contrast(
    client: Client,
    output: Path,
    texts: Path,
    vector_id: str,
    *,
    positive: str | None = None,
    method: Literal["mean", "pca"] = "mean",
    pooling: Literal["mean", "last"] = "mean",
    layers: Sequence[int] | None = None,
    default_layer: int | None = None,
    push: bool = True,
    replace: bool = False,
) -> Vector:
    """Make a vector for any concept, from texts that have it and texts that do not."""
    towards, away = read_contrast(texts, positive)
    if method == "pca" and len(towards) != len(away):
        raise SteerlineError(
            f"PCA needs pairs, but {texts} has {len(towards)} texts on one side and {len(away)} "
            "on the other. Pair them, or use --method mean."
        )
    info = client.info()
    layers, default_layer = _choose_layers(info, layers, default_layer)
    run = _fingerprint(info, towards + away, method, pooling, layers, default_layer)
    destination = Destination(client if push else None, output, run, replace)
    destination.check([vector_id])
    cache = output / f"{vector_id}.contrast.sqlite"
    with capture(client, towards + away, layers, cache, pooling=pooling) as activations:
        rows = {}
        for n in layers:
            both = activations.rows(towards + away, n)
            direction = extraction.contrast_direction(
                both[: len(towards)], both[len(towards) :], method
            )
            rows[n] = (extraction.residual_norm(both) * direction).astype(np.float32)
        provenance = {
            "method": f"contrast-{method}",
            "pooling": pooling,
            "source": texts.resolve().name,
            "texts": [len(towards), len(away)],
            "run": run,
        }
        vector = Vector(rows, (default_layer,), info.model, provenance)
        destination.store({vector_id: vector})
    return vector


def _extract_layer(
    activations: Capture,
    corpus: Corpus,
    layer: int,
    sets: Sequence[Sequence[str]],
    plan: Config,
    split: validation.Split,
) -> tuple[extraction.Directions, LayerSummary]:
    rows = activations.rows(corpus.stories, layer)
    labels = np.array([story.label for story in corpus.stories])
    components = extraction.neutral_components(activations.rows(corpus.neutral, layer))
    emotions = extraction.fit_emotions(rows, labels, components, sets).directions
    accuracy, stability = validation.validate(rows, labels, components, sets, split)
    return emotions | extraction.groups_and_residuals(emotions, plan), LayerSummary(
        scale=extraction.residual_norm(rows),
        components_removed=len(components),
        accuracy=accuracy,
        stability=stability,
    )


def _centring_sets(emotions: list[str], config: Config, recipe: Recipe) -> list[list[str]]:
    """All together; or, as in the paper, each of the config's sets apart, and the rest as one."""
    if recipe == "default":
        return [emotions]
    set_of = {emotion: name for name, members in config.emotions.items() for emotion in members}
    sets = defaultdict(list)
    for emotion in emotions:
        sets[set_of.get(emotion)].append(emotion)
    if alone := [members[0] for members in sets.values() if len(members) == 1]:
        raise SteerlineError(
            f"The paper recipe centres each set of emotions apart, and {alone[0]!r} is alone in "
            "its set. List your sets under [emotions] in a --config file."
        )
    return list(sets.values())


def _choose_layers(
    info: ServerInfo, layers: Sequence[int] | None, default: int | None
) -> tuple[list[int], int]:
    """The default layer is the one asked for, or else the nearest to the server's."""
    chosen = sorted({*(layers or ()), *([] if default is None else [default])}) or [
        info.default_layer
    ]
    depth = info.model.depth
    if depth and not 0 <= chosen[0] <= chosen[-1] < depth:
        raise SteerlineError(f"{info.served_name} has layers 0 to {depth - 1}. Choose among those.")
    if default is None:
        default = min(chosen, key=lambda layer: abs(layer - info.default_layer))
    return chosen, default


def _fingerprint(info: ServerInfo, passages: Sequence[Passage], *settings: object) -> str:
    model = info.model, info.revision, info.dtype, info.quantization
    digest = hashlib.sha256(repr((model, settings)).encode())
    for passage in passages:
        digest.update(repr((passage.label, passage.text)).encode())
    return digest.hexdigest()[:16]

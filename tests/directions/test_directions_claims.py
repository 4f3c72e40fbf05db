"""What the directions report claims, on simulated activations whose truth is known."""

from collections import Counter

import numpy as np
import pytest

from steerline import ModelInfo
from steerline_directions.extract import findings, maths, validation
from steerline_directions.extract.summary import LayerSummary, Summary
from steerline_directions.report import judge_groups
from steerline_directions.stories.corpus import Passage
from steerline_directions.stories.taxonomy import Taxonomy

RUNS, WIDTH = 100, 64
EMOTIONS = [f"e{n}" for n in range(14)]
TAXONOMY = Taxonomy(
    groups={"a": EMOTIONS[:3], "b": EMOTIONS[3:6]},
    residuals={"pure_a": {"of": "a", "without": ["b"]}},
)
ALIKE = "stable, and its members are alike"


def extraction(rng, signals, taxonomy=TAXONOMY):
    """Ten stories an emotion. `signals` has [emotions, d] for each layer; the noise is 1."""
    emotions = EMOTIONS[: len(signals[0])]
    stories = [Passage(e, f"{e} {n}", f"topic {n}") for e in emotions for n in range(10)]
    labels, split = np.array([s.label for s in stories]), validation.split_stories(stories)
    components, layers = np.eye(1, WIDTH), {}
    for layer, signal in reversed([*enumerate(signals)]):
        rows = np.repeat(signal, 10, axis=0) + rng.standard_normal((len(stories), WIDTH))
        accuracy, stability, derived = validation.validate(
            rows, labels, components, [emotions], split, taxonomy
        )
        layers[layer] = LayerSummary(
            scale=1,
            components_removed=1,
            accuracy=accuracy,
            stability=stability,
            derived_stability=derived,
        )
    summary = Summary.model_construct(
        model=ModelInfo(), stories=dict.fromkeys(emotions, 10), config=taxonomy, layers=layers
    )
    return summary, maths.fit_emotions(rows, labels, components, [emotions]).directions


def planted(rng, world):
    signal = rng.standard_normal((len(EMOTIONS), WIDTH)) * (world != "noise")
    if world == "one group of noise":
        signal[:3] = signal[3:].mean(axis=0)
    if world == "empty labels":  # centring makes these three stable, and the same
        signal[:3], signal[3:] = 0, 3 * signal[3:] + 3 * signal[0]
    if world in ("real groups", "twin groups"):
        a, b = rng.standard_normal((2, WIDTH))
        signal[:3] += 1.5 * a
        signal[3:6] += 1.5 * b
    if world == "twin groups":  # other members, and the same mean
        signal[3:6] = 2 * signal[:3].mean(axis=0) - signal[:3]
    return signal


def rates(world):
    """How often each direction gets each verdict, and the headline says each thing."""
    rng, counts = np.random.default_rng(0), Counter()
    for _ in range(RUNS):
        summary, units = extraction(rng, [planted(rng, world)])
        verdicts = {row[0]: row[-1] for row in judge_groups(summary, 0, units).rows}
        counts.update(name for name, verdict in verdicts.items() if verdict.startswith("stable"))
        counts["any alike"] += ALIKE in verdicts.values()
        counts["both alike"] += verdicts["a"] == verdicts["b"] == ALIKE
        headline = findings.headline(summary, 0)
        counts["above noise"] += "cannot be told from noise" not in headline
        counts["all stable"] += "are stable" in headline
    return {claim: count / RUNS for claim, count in counts.items()}


@pytest.mark.parametrize(
    ("world", "false", "true"),
    [
        ("noise", ["a", "b", "pure_a", "any alike", "above noise", "all stable"], []),
        ("one group of noise", ["a", "pure_a", "all stable"], ["b", "above noise"]),
        ("empty labels", ["a", "pure_a", "all stable"], ["above noise"]),
        ("arbitrary groups", ["any alike"], ["a", "b"]),
        ("twin groups", ["pure_a", "all stable"], ["both alike"]),
        ("real groups", [], ["both alike", "pure_a", "all stable"]),
    ],
)
def test_groups_pass_only_if_they_are_real(world, false, true):
    print(world, claimed := rates(world))
    assert [claim for claim in false if claimed.get(claim, 0) > 0.05] == []
    assert [claim for claim in true if claimed.get(claim, 0) < 0.95] == []


@pytest.mark.parametrize(("emotions", "strength"), [(2, 0), (2, 0.2), (6, 0), (6, 0.3)])
def test_among_equal_layers_none_is_called_far_better(emotions, strength):
    rng, claimed = np.random.default_rng(0), 0
    for _ in range(RUNS):
        signal = strength * rng.standard_normal((emotions, WIDTH))
        summary, _ = extraction(rng, [signal] * 8, Taxonomy())
        claimed += "far better" in findings.headline(summary, 0)
    print(f"{emotions} emotions at {strength}: claimed in {claimed} of {RUNS}")
    assert claimed / RUNS <= 0.05


def test_a_far_better_layer_is_the_headline():
    rng = np.random.default_rng(0)
    for _ in range(RUNS):
        signal = rng.standard_normal((7, WIDTH))
        summary, _ = extraction(rng, [0 * signal, 0.6 * signal, 0.1 * signal], Taxonomy())
        assert findings.headline(summary, 0).startswith("Layer 1 is far better than layer 0")
        assert "far better" not in findings.headline(summary, 1)

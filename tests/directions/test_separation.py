"""What is said of a contrast's layers, on simulated activations whose truth is known."""

import re

import numpy as np
import pytest

from steerline.wire import ModelInfo
from steerline_directions.contrast.separation import Side, separate
from steerline_directions.contrast.summary import ContrastSummary, Judged

LAYERS, WIDTH = list(range(8)), 24
PLANT = np.eye(WIDTH)[-1]


class World:
    """Stands for the cache. A passage is an index into `activations`, [texts, layers, d]."""

    width = WIDTH

    def __init__(self, seed, groups, each=3, planted=None, spectrum=1.0):
        rng, sizes = np.random.default_rng(seed), np.arange(1.0, WIDTH + 1) ** -spectrum
        self.groups, shape = groups, (len(LAYERS), WIDTH)
        question = rng.normal(size=(groups, 1, *shape))
        quirk = rng.normal(size=(2, groups, 1, *shape))  # shared by one side's replies to it
        texts = 5 + sizes * (question + quirk + rng.normal(size=(2, groups, each, *shape)))
        for layer, size in (planted or {}).items():
            texts[0, :, :, layer] += size * PLANT
        self.activations, count = texts.reshape(-1, *shape), groups * each
        numbers = np.repeat(range(groups), each).tolist()
        self.sides = Side(range(count), numbers), Side(range(count, 2 * count), numbers)

    def stack(self, passage, layers):
        return self.activations[passage, layers]

    def rows(self, passages, layer):
        return self.activations[passages, layer]

    def measure(self, method="mean"):
        units, layers = separate(self, self.sides, LAYERS, method)
        fixed = {"vector_id": "v", "sha256": "", "model": ModelInfo(), "source": "", "notes": []}
        fixed |= {"pooling": "mean", "raw_length": False, "texts": (0, 0)}
        fixed |= {"groups": self.groups}
        fixed |= {"grouped_by": "questions", "default_layer": 5, "judged": None}
        return units, ContrastSummary(method=method, layers=layers, **fixed)


@pytest.mark.parametrize("method", ["mean", "pca"])
@pytest.mark.parametrize("seed", range(5))
def test_a_planted_direction_is_found_at_its_layer(method, seed):
    units, summary = World(seed, 20, planted={3: 6}).measure(method)
    assert summary.found == [3] and units[3] @ PLANT > 0.98
    assert summary.layers[3].length == pytest.approx(6, rel=0.05)
    assert summary.headline(3).startswith("Layer 3 puts 100% of held-out texts on the right side")
    assert summary.headline(5).endswith("but layer 5 cannot be told from noise.")


@pytest.mark.parametrize("groups", [5, 20])
@pytest.mark.parametrize("spectrum", [0, 3])  # noise in every direction, or nearly all in one
def test_nothing_is_found_where_nothing_was_planted(groups, spectrum):
    summaries = [World(seed, groups, 2, spectrum=spectrum).measure()[1] for seed in range(100)]
    assert sum("This vector cannot be told from noise" in s.headline(5) for s in summaries) >= 95
    accuracy = np.mean([held.accuracy for s in summaries for held in s.held_out.values()])
    assert accuracy == pytest.approx(0.5, abs=0.03)


def test_separation_is_in_standard_deviations_and_ranks_layers_that_accuracy_cannot():
    _, summary = World(0, 300, planted={2: 20, 5: 40}, spectrum=0).measure()
    assert summary.found == [5, 2] and summary.held_out[2].accuracy == pytest.approx(1)
    assert summary.held_out[2].separation == pytest.approx(20 / np.sqrt(3), rel=0.1)
    assert summary.headline(2).endswith("The sides are furthest apart at layer 5.")


def test_a_direction_at_every_layer_is_not_lost_to_their_number():
    worlds = [World(seed, 8, planted=dict.fromkeys(LAYERS, 1.5)) for seed in range(20)]
    assert np.mean([len(world.measure()[1].found) for world in worlds]) > 7


@pytest.mark.parametrize(("groups", "size"), [(12, 3), (40, 1.6), (60, 2)])
def test_the_number_of_groups_that_is_advised_makes_a_direction_about_stable(groups, size):
    def measure(seed, count):
        return World(seed, count, planted={5: size}, spectrum=0).measure()[1]

    headlines = (measure(seed, groups).headline(5) for seed in range(60))  # some find none
    advised = [int(found[1]) for h in headlines if (found := re.search(r"Try (\d+) quest", h))]
    assert len(advised) > 15 and min(advised) > groups
    then = [measure(100 + n, count).held_out[5].stability for n, count in enumerate(advised)]
    assert 0.65 < np.median(then) < 0.8


def test_a_faint_direction_is_called_noisy_and_too_few_texts_unchecked():
    assert "still noisy" in World(0, 150, planted={5: 1}, spectrum=0).measure()[1].headline(5)
    assert "unchecked" in World(0, 4, planted={5: 9}).measure()[1].headline(5)


@pytest.mark.parametrize(("chances", "rates"), [((0.4, 0.4), (0, 0.03)), ((0.3, 0.05), (0.95, 1))])
def test_prompts_are_said_to_bring_out_the_trait_only_if_they_do(chances, rates):
    def elicited(has):
        counts = {"shown": has.sum(axis=0).tolist(), "both": has.all(axis=1).sum()}
        return Judged(judge="j", pairs=100, scored=100, dropped={}, **counts).elicited

    worlds = np.random.default_rng(0).random((1000, 100, 2)) < chances
    assert rates[0] <= np.mean([elicited(has) for has in worlds]) <= rates[1]

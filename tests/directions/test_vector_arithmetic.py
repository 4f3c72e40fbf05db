import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from steerline import ModelInfo
from steerline_directions.vector import Vector, VectorError

quick = settings(max_examples=50, derandomize=True, deadline=None)


@st.composite
def vectors(draw):
    numbers = sorted(draw(st.sets(st.integers(0, 3), min_size=1)))
    random = np.random.default_rng(draw(st.integers(0, 2**32)))
    defaults = draw(st.sets(st.sampled_from(numbers), min_size=1))
    return Vector({n: random.standard_normal(8) for n in numbers}, tuple(defaults))


def effect(vector):
    """What alpha 1 adds at each layer."""
    return np.array([vector.layers[n] if n in vector.default_layers else [0] * 8 for n in range(4)])


@quick
@given(vectors(), vectors(), st.floats(-4, 4))
def test_steering_with_a_combination_is_steering_with_its_parts(a, b, factor):
    assert np.allclose(effect(a - factor * b), effect(a) - factor * effect(b), atol=1e-5)
    assert np.allclose(effect(Vector.mean([a, b])), (effect(a) + effect(b)) / 2, atol=1e-5)


def test_projecting_out_removes_the_whole_span_of_oblique_vectors():
    a, b, c = Vector({0: [1, 2, 3]}), Vector({0: [1e-4, 0, 0]}), Vector({0: [300, 300, 0]})
    assert np.allclose(a.project_out(b, c, 2 * c).layers[0], [0, 0, 3], atol=1e-6)
    assert a.project_out(b).with_norms_of(a).norms[0] == pytest.approx(a.norms[0])


def test_rounding_error_is_never_passed_off_as_a_direction():
    a = Vector({0: [0.1, 0.7, 0.3]})
    with pytest.raises(VectorError, match="Nothing is left"):
        a.project_out(a * 3)
    with pytest.raises(VectorError, match="cannot be rescaled"):
        (a - a * 3 / 3).with_norms_of(a)


def test_vectors_of_different_models_do_not_combine():
    a, b = (Vector({0: [1, 2]}, model=ModelInfo(name=name)) for name in ("base", "instruct"))
    assert (Vector({0: [1, 1]}) + a).model == a.model
    with pytest.raises(VectorError, match="base and instruct"):
        a + b


def test_combine_command_does_the_same_arithmetic(steerline):
    a, b = Vector({1: [3, 4]}), Vector({1: [2, 0]})
    a.save("a.safetensors")
    b.save("b.safetensors")
    for arguments, expected in {
        "sum a.safetensors b.safetensors": [5, 4],
        "mean a.safetensors b.safetensors": [2.5, 2],
        "scale a.safetensors --factor -2": [-6, -8],
        "project-out a.safetensors b.safetensors": [0, 4],
        "project-out a.safetensors b.safetensors --keep-norm": [0, 5],
    }.items():
        steerline("vectors", "combine", *arguments.split(), "-o", "c.safetensors", "--replace")
        assert Vector.load("c.safetensors").layers[1].tolist() == expected
    with pytest.raises(SystemExit, match="--replace"):
        steerline("vectors", "combine", "scale", "a.safetensors", "--by", 2, "-o", "b.safetensors")

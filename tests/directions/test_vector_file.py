from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from steerline import ModelInfo
from steerline.kit.files import write_atomically
from steerline_directions.vector import Vector, VectorError

VERSION_1 = Path(__file__).parent / "fixtures" / "vector-v1.safetensors"


def test_version_1_opens_with_the_same_hash():
    vector = Vector.load(VERSION_1)
    assert {n: row.tolist() for n, row in vector.layers.items()} == {2: [3, 4, 0], 10: [0, -0.5, 1]}
    assert vector.default_layers == (10,)
    assert vector.model == ModelInfo(name="org/model", architecture="llama", width=3, depth=12)
    assert vector.provenance == {"method": "fixture"}
    assert vector.sha256 == "38c20d4e68e28a247016d922e058e8a07dbc25b59421da7c4b9bd36240093c3d"


def test_hash_covers_what_steers_and_nothing_else():
    rows = {1: [1, 2], 2: [3, 4]}
    same = [Vector(rows), Vector(dict(reversed(rows.items())), (2, 1), ModelInfo(), {"a": 1})]
    other = [Vector(rows, (1,)), Vector({1: [1, 2], 3: [3, 4]}), Vector({1: [1, 2], 2: [3, 5]})]
    assert len({vector.sha256 for vector in same}) == 1
    assert len({vector.sha256 for vector in same + other}) == 4


def test_every_truncation_and_every_changed_number_is_refused():
    data = VERSION_1.read_bytes()
    flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(len(data))[-24:]]
    for damaged in [data[:length] for length in range(len(data))] + flipped:
        with pytest.raises(VectorError):
            Vector.from_bytes(damaged)


@pytest.mark.parametrize(
    ("metadata", "advice"), [(None, "vectors import"), ({"format_version": "2"}, "Upgrade")]
)
def test_foreign_or_newer_file_says_what_to_do(metadata, advice):
    with pytest.raises(VectorError, match=advice):
        Vector.from_bytes(safetensors.numpy.save({"layer.0": np.ones(2, "f4")}, metadata))


@pytest.mark.parametrize(
    "layers", [{}, {-1: [1]}, {0: [1], 1: [1, 2]}, {0: [[1]]}, {0: []}, {0: [np.nan]}, {0: [1e39]}]
)
def test_vector_that_could_not_steer_is_refused(layers):
    with pytest.raises(VectorError):
        Vector(layers)


def test_refused_write_leaves_the_old_file_and_nothing_else(tmp_path):
    write_atomically(tmp_path / "a", b"old")
    with pytest.raises(FileExistsError):
        write_atomically(tmp_path / "a", b"new", replace=False)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]

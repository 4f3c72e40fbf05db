"""Making or sending the same vector again leaves its calibration in place."""

from dataclasses import replace

import numpy as np
import pytest

from steerline import Client
from steerline_directions import keep
from steerline_directions.vector import Vector


def calibrated(vector):
    calibration = {"alpha_min": -1, "alpha_max": 2, "sha256": vector.sha256}
    return replace(vector, provenance={**vector.provenance, "calibration": calibration})


@pytest.mark.parametrize(
    ("again", "kept"),
    [
        (Vector({3: [3, 4]}), True),
        (Vector({3: [3.001, 4]}), True),
        (Vector({2: [1, 1], 3: [3, 4]}, (3,)), True),
        (Vector({2: [1, 1], 3: [3, 4]}), False),
        (Vector({3: [4, 3]}), False),
        (Vector({3: [6, 8]}), False),
        (Vector({3: [3, 4, 0]}), False),
    ],
)
def test_a_file_keeps_its_calibration_only_for_a_vector_that_steers_alike(tmp_path, again, kept):
    calibrated(Vector({3: [3, 4]})).save(path := tmp_path / "v.safetensors")
    keep.save(path, again)
    saved = Vector.load(path)
    assert (saved.sha256, "calibration" in saved.provenance) == (again.sha256, kept)


@pytest.mark.parametrize(
    "command",
    [
        "directions extract stories.csv --prefix kept. --controls 0 -o .",
        "directions contrast pairs.csv --id kept.sad -o .",
        "vectors import row.npy --layer 2 --id kept.sad -o kept.sad.safetensors",
        "vectors combine scale plain.safetensors --by 2 --id kept.sad -o kept.sad.safetensors",
        "vectors push plain.safetensors --id kept.sad",
    ],
)
def test_a_command_run_again_keeps_it_on_disk_and_on_the_server(steerline, tiny, tmp_path, command):
    rows = [f"{label},A {label} tale of {n} crows." for label in ("sad", "calm") for n in "23"]
    rows += [f"neutral,There are {n} crows." for n in "234"]
    (tmp_path / "stories.csv").write_text("\n".join(["emotion,text", *rows]))
    (tmp_path / "pairs.csv").write_text("positive,negative\nOh yes,Oh no")
    with Client(tiny.url) as client:
        np.save("row.npy", row := np.ones(client.info().model.width))
        Vector({2: row}).save("plain.safetensors")
        steerline(*command.split(), "--url", tiny.url, "--replace")
        measured = calibrated(Vector.from_bytes(client.pull_vector("kept.sad")))
        client.push_vector("kept.sad", measured.to_bytes(), replace=True)
        measured.save("kept.sad.safetensors")
        for flags in ([], ["--replace"]):
            steerline(*command.split(), "--url", tiny.url, *flags)
            for copy in (client.get_vector("kept.sad"), Vector.load("kept.sad.safetensors")):
                assert copy.provenance["calibration"]["alpha_max"] == 2

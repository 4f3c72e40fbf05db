import io
import pickle
import random
import struct
import time
import tracemalloc
import zipfile

import numpy as np
import pytest

from steerline_directions.formats import export_vector, import_vectors
from steerline_directions.vector import Vector, VectorError


def zipped(name, data, method=zipfile.ZIP_STORED, claimed_size=None):
    with zipfile.ZipFile(output := io.BytesIO(), "w", method) as archive:
        archive.writestr(name, data)
        if claimed_size:
            archive.getinfo(name).file_size = claimed_size
    return output.getvalue()


def gguf_array(length, padding=0):
    """One key, whose value is an array of `length` bytes."""
    return b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 0, length) + bytes(padding)


def npy_header(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(output := io.BytesIO(), header)
    return output.getvalue()


def repeated(depth):
    value = {"x": 1}
    for _ in range(depth):
        value = {"a": value, "b": value}
    return pickle.dumps(value, 2)


DAMAGED = {
    "short_array.gguf": lambda: gguf_array(2**48),
    "long_array.gguf": lambda: gguf_array(10**6, 10**6),
    "many_tensors.gguf": lambda: b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0) + bytes(64),
    "huge_shape.npy": lambda: npy_header((2**29,)),
    "huge_shape.npz": lambda: zipped("layer_1.npy", npy_header((2**29,))),
    "false_size.npz": lambda: zipped("a.npy", bytes(2**26), zipfile.ZIP_DEFLATED, 100),
    "huge_header.safetensors": lambda: struct.pack("<Q", 2**40) + b"{}",
    "memo_index.pt": lambda: zipped("v/data.pkl", b"\x80\x02}r" + struct.pack("<I", 2**25) + b"."),
    "long_bytes.pt": lambda: zipped("v/data.pkl", b"\x80\x04\x8e" + struct.pack("<Q", 2**31)),
    "repeated_branches.pt": lambda: zipped("v/data.pkl", repeated(40)),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_damaged_file_is_refused_at_once_in_little_memory(tmp_path, name):
    (path := tmp_path / name).write_bytes(DAMAGED[name]())
    start = time.process_time()
    tracemalloc.start()
    try:
        with pytest.raises(VectorError, match=f"{name}.* damaged"):
            import_vectors(path, [1])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * 2**20
    assert time.process_time() - start < 10


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".gguf", ".safetensors", ".npz", ".pt", ".npy"])
def test_changed_bytes_give_a_vector_or_a_refusal_by_name(tmp_path, suffix):
    data, rng = export_vector(Vector({1: np.ones(4), 2: np.ones(4)}), suffix), random.Random(0)
    path, refusals = tmp_path / f"v{suffix}", []
    for _ in range(200):
        changed = bytearray(data)
        changed[rng.randrange(len(data))] = rng.choice([0, 1, 57, 127, 255])
        path.write_bytes(changed)
        try:
            import_vectors(path, "all")
        except VectorError as error:
            refusals.append(str(error))
    assert refusals
    assert all(path.name in refusal for refusal in refusals)

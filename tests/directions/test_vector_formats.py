from fractions import Fraction

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from steerline import Client, ModelInfo
from steerline_directions.formats import export_vector, import_vectors
from steerline_directions.models import mismatch
from steerline_directions.vector import Vector, VectorError

ROWS = np.arange(12, dtype="f4").reshape(3, 4) / 8  # exact in bfloat16 too
OURS = Vector(
    dict(zip([2, 9, 10], ROWS, strict=True)),
    (9,),
    ModelInfo(name="org/model", architecture="llama", width=4, depth=12),
    {"recipe": "paper"},
)


def exported(tmp_path, suffix, layers=()):
    (path := tmp_path / f"vector{suffix}").write_bytes(export_vector(OURS, suffix, layers))
    return path


def rows(path, *arguments, **options):
    (vector,) = import_vectors(path, *arguments, **options).values()
    return {layer: row.tolist() for layer, row in vector.layers.items()}


def write_gguf(path, hint, width=4, kind="controlvector"):
    writer = gguf.GGUFWriter(path, kind)
    writer.add_string("controlvector.model_hint", hint)
    for layer in (1, 2):
        writer.add_tensor(f"direction.{layer}", np.full(width, layer, "f2"))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors"])
def test_round_trip_keeps_hash_model_and_provenance(tmp_path, suffix):
    back = import_vectors(exported(tmp_path, suffix, [2, 9, 10]))[""]
    assert (back.sha256, back.model, back.provenance) == (OURS.sha256, OURS.model, OURS.provenance)


@pytest.mark.parametrize("suffix", [".gguf", ".npz", ".pt", ".npy"])
def test_export_holds_only_the_layers_that_steer_by_default(tmp_path, suffix):
    assert rows(exported(tmp_path, suffix), [9] * (suffix == ".npy")) == {9: ROWS[1].tolist()}


def test_torch_reads_the_exported_file(tmp_path):
    loaded = torch.load(exported(tmp_path, ".pt", [2, 9, 10]), weights_only=True)
    assert {n: t.tolist() for n, t in loaded.items()} == {
        n: r.tolist() for n, r in OURS.layers.items()
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_torchs_own_files_are_read_views_and_all(tmp_path, dtype):
    column = torch.tensor(ROWS, dtype=dtype)[1:, 2]
    for saved in (
        {7: column},
        {"model.layers.7": torch.nn.Parameter(column[None])},
        {"vector": column, "layer": 7, "steps": torch.arange(5)},
    ):
        torch.save(saved, tmp_path / "v.pt")
        assert rows(tmp_path / "v.pt") == {7: [0.75, 1.25]}
    safetensors.torch.save_file({"layer_8": column.contiguous()}, tmp_path / "v.safetensors")
    assert rows(tmp_path / "v.safetensors", shift=-1) == {7: [0.75, 1.25]}


def test_pickled_objects_are_refused(tmp_path):
    torch.save({1: Fraction(1, 2)}, tmp_path / "v.pt")
    np.save(tmp_path / "v.npy", {1: ROWS[0]})
    for name, message in {"v.pt": "holds a fractions.Fraction", "v.npy": "plain arrays"}.items():
        with pytest.raises(VectorError, match=message):
            import_vectors(tmp_path / name, [1])


def test_rows_without_layers_ask_for_them_whatever_the_files_name(tmp_path):
    np.save(path := tmp_path / "layer_10.npy", ROWS)
    for layers in ([], [10]):
        with pytest.raises(VectorError, match="--layer"):
            import_vectors(path, layers)
    assert rows(path, [4, 5, 6]) == dict(zip([4, 5, 6], ROWS.tolist(), strict=True))


@pytest.mark.parametrize("suffix", [".gguf", ".safetensors", ".npz", ".pt", ".npy"])
def test_truncated_file_is_refused_by_name(tmp_path, suffix):
    path = exported(tmp_path, suffix)
    for data in (path.read_bytes()[:-24], b""):
        path.write_bytes(data)
        with pytest.raises(VectorError, match=path.name):
            import_vectors(path, [9])


@pytest.mark.parametrize(
    ("hint", "model"),
    [
        ("qwen2.5", ModelInfo(architecture="qwen2")),
        ("Llama-3.1", ModelInfo(architecture="llama")),
        ("Qwen2.5-7B-Instruct", ModelInfo(name="Qwen2.5-7B-Instruct")),
        ("unknown", None),
    ],
)
def test_control_vector_keeps_its_layers_length_and_model(tmp_path, hint, model):
    vector = import_vectors(write_gguf(tmp_path / "v.gguf", hint))[""]
    assert (vector.model, vector.default_layers, vector.norms) == (model, (1, 2), {1: 2, 2: 4})


def test_file_of_several_vectors_gives_each_or_the_one_asked_for(steerline):
    np.savez("set.npz", layer_7__sad=ROWS[0], layer_14__sad=ROWS[1], layer_7__calm=ROWS[2])
    steerline("vectors", "import", "set.npz", "-o", "all")
    steerline("vectors", "import", "set.npz", "--key", "sad", "--layer", 14, "-o", "v.safetensors")
    assert list(Vector.load("all/set.calm.safetensors").layers) == [7]
    assert Vector.load("v.safetensors").sha256 == Vector({7: ROWS[0], 14: ROWS[1]}, (14,)).sha256


def test_import_for_another_model_is_refused_naming_both(steerline, tiny):
    with Client(tiny.url) as client:
        write_gguf("formats-other.gguf", "mistral", client.info().model.width)
        command = ["vectors", "import", "formats-other.gguf", "--url", tiny.url]
        with pytest.raises(SystemExit, match=r"mistral.*qwen2"):
            steerline(*command)
        steerline(*command, "--any-model")
        steerline("vectors", "export", "formats-other", "-o", "back.npy", "--url", tiny.url)
        assert np.load("back.npy")[:, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("hint", "served"),
    [
        ("qwen3moe", "qwen3_moe"),
        ("qwen3_moe", "qwen3_moe"),
        ("gpt-oss", "gpt_oss"),
        ("qwen35", "qwen3_5"),
        ("Qwen3.5", "qwen3_5_text"),
        ("llama4", "llama4_text"),
        ("qwen", "qwen2"),
        ("qwen", "qwen"),
        ("deepseek2", "deepseek_v3"),
        ("command-r", "cohere"),
    ],
)
def test_hint_is_accepted_by_its_own_architecture_and_no_other(tmp_path, hint, served):
    vector = import_vectors(write_gguf(tmp_path / "v.gguf", hint))[""]
    own, other = ModelInfo(architecture=served), ModelInfo(architecture="gemma2")
    assert mismatch(vector, own) is None
    assert "gemma2" in mismatch(vector, other)


def test_mistral_takes_a_vector_that_llama_cpp_calls_llama(tmp_path):
    vector = import_vectors(write_gguf(tmp_path / "v.gguf", "llama"))[""]
    served = ModelInfo(architecture="mistral")
    own = Vector(vector.layers, model=served)
    for made in (vector, Vector.from_bytes(vector.to_bytes()), 2 * vector, vector + own):
        assert mismatch(made, served) is None
        assert mismatch(made, ModelInfo(architecture="gemma2"))
    assert mismatch(vector + own, ModelInfo(architecture="llama"))


def test_all_puts_a_lone_row_at_every_layer_that_the_server_steers(steerline, tiny):
    with Client(tiny.url) as client:
        info = client.info()
        np.save("formats-all.npy", np.ones(info.model.width))
        steerline("vectors", "import", "formats-all.npy", "--layers", "all", "--url", tiny.url)
        pushed = Vector.from_bytes(client.pull_vector("formats-all"))
    assert list(pushed.default_layers) == info.steer_layers

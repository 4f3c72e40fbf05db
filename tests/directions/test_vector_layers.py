import numpy as np
import pytest
import safetensors.numpy
import torch

from steerline_directions.formats import import_vectors
from steerline_directions.vector import Vector, VectorError

STACK = torch.arange(4.0)[:, None].repeat(1, 3)  # row N is filled with N
A, B = STACK[1], STACK[2]


@pytest.fixture
def steered(tmp_path):
    """Import `saved`, and give {layer that steers: which row of STACK it got}."""

    def run(saved, layers=(), protocol=2, **options):
        torch.save(saved, tmp_path / "v.pt", pickle_protocol=protocol)
        (vector,) = import_vectors(tmp_path / "v.pt", layers, **options).values()
        return {layer: vector.layers[layer][0] for layer in vector.default_layers}

    return run


@pytest.mark.parametrize("shift", [-1, 0, 2])
@pytest.mark.parametrize(
    ("saved", "layers", "expected"),
    [
        ({5: A}, [], {5: 1}),
        ({"vector": A, "layer": 5}, [], {5: 1}),
        ({"vector": A, "Layer_Idx": torch.tensor(5)}, [], {5: 1}),
        ({"vector": A.tolist(), "metadata": {"layer": "5"}}, [], {5: 1}),
        ({"vector": A, "hook_name": "blocks.5.hook_resid_post"}, [], {5: 1}),
        ({"vectors": STACK[1:3], "layers": [5, 2]}, [], {5: 1, 2: 2}),
        ({"vectors": [A, B], "layer_ids": torch.tensor([5, 2]).int()}, [], {5: 1, 2: 2}),
        ([{"layer": 5, "vector": A}, {"layer": 2, "vector": B}], [], {5: 1, 2: 2}),
        ({"blocks.6.hook_resid_pre": A}, [], {5: 1}),
        ({"vector": A, "layer": 6, "site": "resid_pre"}, [], {5: 1}),
        ({"layer_5__attention": A}, [], {5: 1}),
        (A, [5], {5: 1}),
        (STACK[1:3], [5, 2], {5: 1, 2: 2}),
    ],
)
def test_shift_applies_wherever_the_layer_came_from(steered, saved, layers, expected, shift):
    assert steered(saved, layers, shift=shift) == {n + shift: row for n, row in expected.items()}


@pytest.mark.parametrize("saved", [STACK, tuple(STACK[:, None]), dict(enumerate(STACK))])
def test_hidden_states_lose_their_embeddings_and_one_layer_can_be_picked(steered, saved, capsys):
    assert steered(saved, shift=-1) == steered(saved, "all", shift=-1) == {0: 1, 1: 2, 2: 3}
    assert "embeddings is left out" in capsys.readouterr().err
    assert steered(saved, [1], shift=-1) == {1: 2}
    assert steered(saved, [1], shift=0) == {1: 1}


@pytest.mark.parametrize(
    ("saved", "layers", "message"),
    [
        (STACK, [1], "--shift 0 if the first is layer 0"),
        ({"vectors": STACK, "layers": [1, 2]}, [], "does not say their layers"),
        ({"vectors": STACK[:2], "layers": [2, 4]}, [3], "no layer 3. It has layers 2,4"),
        ({"vectors": STACK[:2], "layers": [2, 2]}, [], "second row for layer 2"),
        ({"vector": A, "layer": 2, "hook": "blocks.3.hook_resid_post"}, [], "disagree"),
        ({3: A, "3": B}, [], "keys read the same"),
        ({-1: A, -2: B}, [], "Correct it with --shift"),
        ({"blocks.0.hook_resid_pre": A}, [], "for the embeddings"),
        ({"blocks.3.hook_resid_mid": A}, [], "not the residual stream"),
        ({"blocks.3.hook_mlp_out": A}, [], "not the residual stream"),
        ({"blocks.3.attn.hook_z": A}, [], "not the residual stream"),
        ({"model.layers.3.post_attention_layernorm": A}, [], "not the residual stream"),
        ({"vector": A, "layer": 3, "layer_type": "self_attn"}, [], "not the residual stream"),
        ({3: np.array([None, 1.0])}, [], "array of objects"),
    ],
)
def test_unclear_layers_and_other_sites_are_refused(steered, saved, layers, message):
    with pytest.raises(VectorError, match=message):
        steered(saved, layers)


def test_key_picks_the_residual_stream_from_a_cache_of_several_sites(steered):
    cache = {"blocks.3.hook_mlp_out": A, "blocks.3.hook_resid_post": B}
    assert steered(cache, key="hook_resid_post") == {3: 2}


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize("dtype", ["f2", "<f4", ">f8"])
def test_numpy_arrays_and_keys_inside_a_torch_file_are_read(steered, dtype, protocol):
    array = STACK.numpy().astype(dtype)
    assert steered({np.int64(2): array[1], 3: array[2]}, (), protocol) == {2: 1, 3: 2}
    saved = {"layers": np.array([7, 5]), "vectors": np.asfortranarray(array[2:])}
    assert steered(saved, (), protocol) == {7: 2, 5: 3}


def test_list_of_layers_is_read_from_every_format(tmp_path):
    np.savez(tmp_path / "v.npz", vectors=STACK[:2].numpy(), layers=[2.0, 4.0])
    tensors = {"vectors": STACK[:2].numpy()}
    safetensors.numpy.save_file(tensors, tmp_path / "v.safetensors", {"layers": "[2, 4]"})
    for name in ("v.npz", "v.safetensors"):
        assert import_vectors(tmp_path / name)[""].default_layers == (2, 4)


def test_each_vector_takes_the_layer_beside_it(tmp_path):
    saved = {"sad": {"v": A, "layer": 2}, "calm": {"v": B, "layer": 4}}
    torch.save(saved, tmp_path / "v.pt")
    found = import_vectors(tmp_path / "v.pt")
    assert {n: v.default_layers for n, v in found.items()} == {"sad_v": (2,), "calm_v": (4,)}


def test_import_says_which_layers_will_steer_and_which_keys_it_did_not_use(steerline):
    torch.save({"vectors": STACK, "layers": [1, 2, 3, 7], "scale": 8.0}, "v.pt")
    said = steerline("vectors", "import", "v.pt", "--layer", 2, "-o", "out")
    assert "v will steer layer 2. It holds layers 1-3,7." in said
    assert "Keys not used: 'scale'." in said


def test_all_layers_are_exported_and_imported(steerline):
    Vector(dict(enumerate(STACK.numpy())), (2,)).save("v.safetensors")
    steerline("vectors", "export", "v.safetensors", "--layers", "all", "-o", "v.npy")
    for name in ("v.npy", "v.safetensors"):
        assert "steer layers 0-3." in steerline("vectors", "import", name, "--layers=all", "-o=out")

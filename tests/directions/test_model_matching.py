import pytest

from steerline import ModelInfo
from steerline_directions.models import default_layer, mismatch
from steerline_directions.vector import Vector

SERVED = ModelInfo(name="Qwen/Qwen2.5-32B-Instruct", architecture="qwen2", width=2, depth=64)


def made_for(**changes):
    return Vector({40: [1, 0]}, model=SERVED.model_copy(update=changes))


@pytest.mark.parametrize(
    "name",
    [
        "/models/qwen2.5-32b-instruct/",
        "Qwen/Qwen2.5-32B-Instruct-GPTQ-Int4",
        "unsloth/Qwen2.5-32B-Instruct-bnb-4bit",
        "/cache/models--Qwen--Qwen2.5-32B-Instruct/snapshots/5ede1c",
    ],
)
def test_folder_organisation_and_quantisation_do_not_make_another_model(name):
    assert mismatch(made_for(name=name), SERVED) is None


def test_sibling_model_is_refused_naming_both_unless_waived():
    vector = made_for(name="Qwen/Qwen2.5-Coder-32B-Instruct")
    assert vector.model.name in mismatch(vector, SERVED)
    assert SERVED.name in mismatch(vector, SERVED)
    assert mismatch(vector, SERVED, any_model=True) is None


@pytest.mark.parametrize("vector", [made_for(depth=48), Vector({0: [1]}), Vector({64: [1, 0]})])
def test_width_and_depth_are_never_waived(vector):
    assert mismatch(vector, SERVED, any_model=True)


def test_default_layer_is_the_studys_or_at_the_same_depth():
    models = [("qwen2", 64), ("gemma3_text", 62), ("llama", 30)]
    assert [default_layer(*model) for model in models] == [40, 40, 18]

"""GGUF control vectors, as llama.cpp, repeng and EasySteer write them: `direction.N` a layer."""

import json
import re
import tempfile
from pathlib import Path

import gguf

from steerline.wire import ModelInfo
from steerline_directions.formats.arrays import Contents
from steerline_directions.vector import Vector, VectorError


def read(path: Path) -> Contents:
    reader = gguf.GGUFReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    if (kind := fields.get("general.architecture")) != "controlvector":
        raise VectorError(f"it is a {kind!r:.40} file, not a control vector.")
    arrays = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    if ours := json.loads(fields.get("steerline.vector", "null")):
        model = ours["model"] and ModelInfo.model_validate(ours["model"])
        return Contents(arrays, model, (), ours["default_layers"], ours["provenance"])
    return Contents(arrays, _hinted_model(fields.get("controlvector.model_hint", "")))


def to_bytes(vector: Vector) -> bytes:
    ours = {
        "model": vector.model and vector.model.model_dump(),
        "default_layers": vector.default_layers,
        "provenance": dict(vector.provenance),
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "vector.gguf"
        writer = gguf.GGUFWriter(path, "controlvector")
        hint = vector.model and vector.model.architecture
        writer.add_string("controlvector.model_hint", hint or "unknown")  # repeng requires one
        writer.add_uint32("controlvector.layer_count", len(vector.layers))
        writer.add_string("steerline.vector", json.dumps(ours))
        for layer, row in vector.layers.items():
            writer.add_tensor(f"direction.{layer}", row)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def _hinted_model(hint: str) -> ModelInfo | None:
    """The hint is free text: a model type ("qwen2"), a release ("qwen2.5") or a whole name."""
    if hint.lower() in ("", "unknown"):
        return None
    if re.search(r"(?i)/|\d[bm]\b", hint):
        return ModelInfo(name=hint)
    return ModelInfo(architecture=re.sub(r"(?<=llama)[-\d.]+$|\.\d+$|-", "", hint.lower()))

"""GGUF control vectors, as llama.cpp, repeng and EasySteer write them: `direction.N` a layer."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from steerline.wire import ModelInfo
from steerline_directions.formats.contents import Contents, check_size
from steerline_directions.hints import hinted_model
from steerline_directions.vector import Vector, VectorError

_MAX_VALUES = 20_000  # in the header, where a layer takes 7


class _BoundedReader(gguf.GGUFReader):
    """gguf's reader trusts the counts in a header, and reads on past the end of the file."""

    values = 0

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self.values += 1
        if self.values > _MAX_VALUES:
            raise ValueError("its header is too long for a control vector")
        if int(offset) + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise ValueError("it ends too soon")
        return super()._get(offset, dtype, count, override_order)


def read(path: Path) -> Contents:
    reader = _BoundedReader(path)
    fields = {name: field.contents() for name, field in reader.fields.items()}
    if (kind := fields.get("general.architecture")) != "controlvector":
        raise VectorError(f"it is a {kind!r:.40} file, not a control vector.")
    check_size(4 * t.n_elements for t in reader.tensors)
    arrays = {
        t.name: gguf.dequantize(t.data, t.tensor_type) if t.data.dtype == np.uint8 else t.data
        for t in reader.tensors
    }
    if ours := json.loads(fields.get("steerline.vector", "null")):
        model = ours["model"] and ModelInfo.model_validate(ours["model"])
        defaults = list(map(int, ours["default_layers"]))
        return Contents(arrays, model, defaults, dict(ours["provenance"]))
    hint = fields.get("controlvector.model_hint", "").strip()
    if hint.lower() in ("", "unknown"):
        return Contents(arrays)
    if re.search(r"(?i)/|\d[bm]\b", hint):
        return Contents(arrays, ModelInfo(name=hint))
    provenance = {"method": "import", "source": path.name, "model_hint": hint}
    return Contents(arrays, hinted_model(hint), (), provenance)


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

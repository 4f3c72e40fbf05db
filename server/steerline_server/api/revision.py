"""Which weights are served, so that a resumed run can notice a change under the same name."""

import hashlib
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each file: reading 65 GB whole would take minutes


def revision_of(model: str, asked: str | None) -> str | None:
    """The hub's commit or, for a folder, a hash of samples spread through its weight files."""
    if not Path(model).is_dir():
        try:
            config = try_to_load_from_cache(model, "config.json", revision=asked)
        except ValueError:  # not a name on the hub
            return None
        return Path(config).parent.name if isinstance(config, str) else None
    digest = hashlib.sha256()
    for path in sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:40]

"""Which model is served, so that a run can notice a change under the same name."""

import hashlib
import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from steerline.errors import SteerlineError

# As vLLM does, take the first of these that the checkpoint has.
_WEIGHTS = ("*.safetensors", "*.bin", "*.pt", "*.gguf")
_SAMPLES, _SAMPLE_BYTES = 256, 4096  # of each file, for a folder's revision


def fingerprint(weights: Iterable[Path], settings: object, loaded_after: float) -> str:
    """Every byte of `weights`, and `settings`: whatever else decides the model's answers."""
    weights = list(weights)
    with ThreadPoolExecutor() as threads:
        digests = list(threads.map(_sha256, weights))
    for path in weights:
        downloaded = "snapshots" in path.parts  # by the hub's client, perhaps just now
        if not downloaded and path.stat().st_ctime > loaded_after:
            raise SteerlineError(f"{path} changed while the model was loading. Start again.")
    whole = json.dumps([digests, settings], sort_keys=True, default=str)
    return hashlib.sha256(whole.encode()).hexdigest()[:32]


def weight_files(model: str, revision: str | None) -> list[Path]:
    """Empty if the weights are not on this machine's disks."""
    if Path(model).is_file():
        return [Path(model)]
    folder = Path(model) if Path(model).is_dir() else _snapshot(model, revision)
    found = (sorted(folder.glob(pattern)) for pattern in _WEIGHTS) if folder else ()
    return next(filter(None, found), [])


def revision_of(model: str, asked: str | None) -> str | None:
    """The hub's commit or, for a folder, a hash of samples spread through its weight files."""
    if not Path(model).is_dir():
        snapshot = _snapshot(model, asked)
        return snapshot.name if snapshot else None
    digest = hashlib.sha256()
    for path in sorted([*Path(model).glob("*.safetensors"), *Path(model).glob("*.bin")]):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(size // _SAMPLES, _SAMPLE_BYTES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:40]


def _snapshot(model: str, revision: str | None) -> Path | None:
    for name in ("config.json", "adapter_config.json"):
        try:
            config = try_to_load_from_cache(model, name, revision=revision)
        except ValueError:  # not a name on the hub
            return None
        if isinstance(config, str):
            return Path(config).parent
    return None


def _hub_digest(path: Path) -> str | None:
    """The hub's cache names a large file by its SHA-256, which saves reading 65 GB again."""
    blob = path.resolve()
    named = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    return blob.name if named else None


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return _hub_digest(path) or hashlib.file_digest(file, "sha256").hexdigest()

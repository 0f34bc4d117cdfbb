"""Finds a Hugging Face config: a file, a model directory or a name on the Hub."""

import json
import re
from pathlib import Path
from typing import Any

from ledgerprobe.errors import InputError

_LARGEST_BYTES = 16 << 20
_KEYS_OF_RECORDINGS = ("traceEvents", "ph", "pretrained_config", "builder_config")
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")


def read_config(name: str) -> dict[str, Any]:
    path = Path(name)
    if path.is_dir():
        path /= "config.json"
    elif not path.exists() and not path.parent.name.startswith(".") and _looks_like_hub_name(name):
        path = _download(name)
    try:
        with path.open("rb") as file:
            raw = file.read(_LARGEST_BYTES + 1)
        if len(raw) > _LARGEST_BYTES:
            raise InputError(f"{path}: is over the limit of {_LARGEST_BYTES >> 20} MiB for a config")
        config = json.loads(raw.decode(json.detect_encoding(raw), errors="replace"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not valid JSON: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path}: is not a model's config")
    return config


def model_name(name: str) -> str:
    """What to call the model whose config is there."""
    path = Path(name)
    if not path.exists():
        return name
    path = path.absolute()
    return path.parent.name if path.name == "config.json" else path.name.removesuffix(".json")


def is_recording_file(path: Path) -> bool:
    """Whatever is not plainly a recording or a plan is taken for a config, so that a broken config is named as one."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_LARGEST_BYTES)
    has_keys = any(f'"{key}"'.encode() in head for key in _KEYS_OF_RECORDINGS)
    return has_keys or head.startswith((b"\x1f\x8b", b"SQLite")) or path.suffix in (".csv", ".nsys-rep")


def _looks_like_hub_name(name: str) -> bool:
    return bool(_HUB_NAME.fullmatch(name)) and not name.endswith(".json")


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the client has many, over several HTTP libraries
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        raise InputError(f"{name}: is no file or directory, and the Hub gave no config: {cause}") from error

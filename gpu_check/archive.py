"""Writes the results and the recordings into one archive, which names neither the machine nor its user."""

import io
import json
import re
import socket
import sys
import tarfile
from pathlib import Path
from typing import Any

_HOST_FIELD = re.compile(r'("(?:host|host_name|hostname)"\s*:\s*)"[^"]*"')
_GPU_UUID = re.compile(r"(?<=GPU-)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_FOLDERS = re.compile(r"(?<![\w./>)\]])/(?:[\w.@+~-]+/)+")
_NO_UUID = "00000000-0000-0000-0000-000000000000"
_LARGEST_FILE = 8_000_000


def write_archive(path: Path, results: dict[str, Any], recordings: Path) -> None:
    files = sorted(file for file in recordings.rglob("*") if file.is_file() and file.name != "result.json")
    too_large = [file for file in files if file.stat().st_size > _LARGEST_FILE]
    results = results | {"left_out": [str(file.relative_to(recordings)) for file in too_large]}
    folders = _own_folders(recordings)
    with tarfile.open(path, "w:xz", preset=2) as archive:
        text = json.dumps(_without_host(results), indent=1, ensure_ascii=False)
        _add(archive, "results.json", _anonymous(text + "\n", folders))
        for file in files:
            if file not in too_large:
                text = file.read_text(errors="replace")
                text = _without_host(text) if file.suffix == ".csv" else text
                _add(archive, f"recordings/{file.relative_to(recordings)}", _anonymous(text, folders))


def _own_folders(recordings: Path) -> list[str]:
    """These are replaced by name, as a user's folder may have a space in it or end a path. The longest is first."""
    folders = {recordings.parent, Path.home(), Path(__file__).parents[1], Path(sys.prefix), Path(sys.base_prefix)}
    return sorted((str(folder) for folder in folders if folder != folder.parent), key=len, reverse=True)


def _anonymous(text: str, folders: list[str]) -> str:
    for folder in folders:
        text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?![\w.-])", "...", text)
    text = _FOLDERS.sub(".../", text)
    return _GPU_UUID.sub(_NO_UUID, _HOST_FIELD.sub(r'\1"unknown"', text))


def _without_host(value: Any) -> Any:
    """This is for free text. A host's name may be any word, so keys and kernels' names must not be searched for it."""
    if isinstance(value, str):
        return re.sub(rf"(?<![\w-]){re.escape(socket.gethostname())}(?![\w-])", "unknown", value)
    if isinstance(value, dict):
        return {key: _without_host(item) for key, item in value.items()}
    return [_without_host(item) for item in value] if isinstance(value, list) else value


def _add(archive: tarfile.TarFile, name: str, text: str) -> None:
    """A member that is made here has no owner and no date."""
    member, data = tarfile.TarInfo(f"gpu-check/{_GPU_UUID.sub(_NO_UUID, name)}"), text.encode()
    member.size = len(data)
    archive.addfile(member, io.BytesIO(data))

"""Names the factors of vLLM's compile-cache key, and compares them with the cache's other entries."""

import json
from pathlib import Path
from typing import Any

import torch

from ledgerprobe.adapter import flatten, nearest_cache_entry

_ENTRIES_COMPARED = 500
_COMPILER_PARTS = ("system", "torch_build", "inductor", "functorch")
_DIGESTS = {"config_hash": "settings", "compiler_hash": "compiler", "code_hash": "sources"}


def _named(env: Any, config: Any, compiler: Any, sources: Any) -> dict[str, str]:
    return {
        **flatten("env", env or {}),
        **flatten("config", config if isinstance(config, dict) else {}),
        **flatten("compiler", dict(zip(_COMPILER_PARTS, compiler or (), strict=False))),
        **{f"source.{source['path']}": source.get("hash", "")[:12] for source in sources or ()},
    }


def factors_from(results: dict[str, list[Any]]) -> dict[str, str]:
    """From what vLLM's own hashing functions returned, call by call."""
    if not results:
        return {}
    *_, env, config = results.get("compute_env_and_config_hashes", [(None, None)])[0]
    compiler = results.get("get_inductor_factors", [None])[0]
    sources = results.get("get_code_factors", [None])[-1]
    return {"version.torch": str(torch.__version__), **_named(env, config, compiler, sources)}


def edited_sources(results: dict[str, list[Any]]) -> list[str]:
    """On loading an artifact, vLLM hashes the sources that it holds, and then those on disk."""
    hashed = results.get("get_code_factors", [])
    return [source["path"] for source in hashed[-1] if source not in hashed[-2]] if len(hashed) > 1 else []


def _factors_of_entry(entry: Path) -> dict[str, str] | None:
    try:
        stored = json.loads(min(entry.glob("rank_*/*/cache_key_factors.json")).read_bytes())
        if "config" not in stored:  # 0.32
            digests = {f"digest.{name}": stored[field][:12] for field, name in _DIGESTS.items()}
            return {**flatten("env", stored["env"]), **digests}
        sources = stored.get("code", {}).get("files")
        return _named(stored["env"], stored.get("config"), stored.get("compiler", {}).get("inductor"), sources)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None  # an entry that is half written, or another version's, explains nothing


def nearest_entry(own: Path) -> tuple[str | None, list[Any]]:
    """The key of the entry that differs least from `own`, and how it differs."""
    factors = _factors_of_entry(own)
    try:
        others = sorted((path for path in own.parent.iterdir() if path != own), key=lambda path: -path.stat().st_mtime)
    except OSError:
        others = []
    if factors is None:  # with no factors to go by, the newest
        return next((entry.name for entry in others if any(entry.glob("rank_*/model"))), None), []
    entries = {entry.name: theirs for entry in others[:_ENTRIES_COMPARED] if (theirs := _factors_of_entry(entry))}
    return nearest_cache_entry(factors, entries)

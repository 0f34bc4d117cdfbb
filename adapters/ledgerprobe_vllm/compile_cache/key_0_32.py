"""vLLM 0.32 keeps only digests of most cache-key factors, so here they are gathered as it works the key out."""

import hashlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.compilation import caching
from vllm.config import utils

from ledgerprobe.adapter import Hooks


def gather_factors(config: Any, results: dict[str, list[Any]], hooks: Hooks) -> None:
    """Fill `results` with what the hashing functions of later versions return."""

    def note_settings(env: Any) -> None:
        results.setdefault("compute_env_and_config_hashes", []).append((env, _config_factors(config)))
        traced = [path for path in config.compilation_config.traced_files if Path(path).is_file()]
        if traced:
            note_sources((path, Path(path).read_text()) for path in traced)

    def note_sources(contents: Iterable[tuple[str, str]]) -> None:
        sources = [{"path": path, "hash": hashlib.sha256(text.encode()).hexdigest()} for path, text in sorted(contents)]
        results.setdefault("get_code_factors", []).append(sources)

    hooks.add(envs, "compile_factors", after=note_settings)
    hooks.add(caching, "_compute_code_hash_with_content", after=lambda _hash, files: note_sources(files.items()))


def _config_factors(config: Any) -> dict[str, Any]:
    """Each section's hashed fields, or its digest where it hashes them by hand."""
    fields: dict[int, Any] = {}
    sections = {name: section for name, section in vars(config).items() if hasattr(section, "compute_hash")}
    hooks = Hooks(lambda _error: None)  # the section's digest then stands for its fields
    hooks.add(utils, "get_hash_factors", after=lambda found, section, *_, **__: fields.update({id(section): found}))
    try:
        digests = {name: section.compute_hash() for name, section in sections.items()}
    finally:
        hooks.remove()
    return {name.removesuffix("_config"): fields.get(id(sections[name]), digests[name][:12]) for name in sections}

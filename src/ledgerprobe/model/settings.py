"""The language model's settings in a Hugging Face config, each checked as it is read."""

import re
from collections.abc import Mapping
from typing import Any

from ledgerprobe.model.families import FAMILIES

ConfigJson = dict[str, Any]

TEXT_SECTIONS = ("thinker_config", "text_config", "llm_config", "language_config")
TRY_EMULATE = "`ledgerprobe emulate` records any model that the engine serves, and `budget` and `size` take its run"
_OTHER_NAMES = {
    "n_embd": "hidden_size", "n_layer": "num_hidden_layers", "n_head": "num_attention_heads",
    "n_positions": "max_position_embeddings", "n_inner": "intermediate_size", "torch_dtype": "dtype",
    "attention_head_dim": "head_dim", "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias", "attention_output_gate": "attn_output_gate",
    "_sliding_window_pattern": "sliding_window_pattern", "compression_config": "quantization_config",
    "sparse_num_index_heads": "index_n_heads", "sparse_index_dim": "index_head_dim",
    "sparse_block_size": "index_block_size", "sparse_topk_blocks": "index_topk_blocks",
}  # fmt: skip
# Each gives some layers a shape that the other settings do not tell.
_NOT_MODELLED = ("pruned_heads", "block_configs", "per_layer_config", "add_cross_attention", "cross_attention_layers")
_DRAFT_CLASS = re.compile(r"\w*(eagle|draft|medusa|dflash|dspark|mtp)\w*", re.IGNORECASE)


def _tidied(value: Any) -> Any:
    """Other tools write 4096.0 for 4096, and "false" for false."""
    if isinstance(value, dict):
        return {name: _tidied(inner) for name, inner in value.items()}
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return {"true": True, "false": False}.get(value.strip().lower(), value) if isinstance(value, str) else value


def is_wrapper(config: ConfigJson) -> bool:
    return any(map(config.get, TEXT_SECTIONS))


def _levels(config: ConfigJson) -> list[ConfigJson]:
    """From the outermost wrapper to the language model and its own sections."""
    inner = next((config[name] for name in TEXT_SECTIONS if config.get(name)), None)
    return [config, config.get("sparse_attention_config") or {}, *(_levels(inner) if inner else ())]


def text_settings(config: ConfigJson) -> ConfigJson:
    """The language model's own, and its wrappers' where it has none. A null stays, since it is not a default."""
    settings: ConfigJson = {}
    for own in _levels(_tidied(config)):
        for name in sorted(own.keys() - TEXT_SECTIONS, key=lambda name: name not in _OTHER_NAMES):
            if own[name] is not None or _OTHER_NAMES.get(name, name) not in settings:
                settings[_OTHER_NAMES.get(name, name)] = own[name]
    return settings


class ModelSettings:
    """Raises ValueError, with the setting's name, for one that is missing or makes no sense."""

    def __init__(self, config: ConfigJson) -> None:
        self.values = text_settings(config)
        kind = self.needed("model_type")
        if kind not in FAMILIES:
            raise ValueError(f"the architecture {kind!r} is not supported; {TRY_EMULATE}")
        self.family = FAMILIES[kind]
        self.given = {name: value for name, value in self.values.items() if value is not None}
        self.values = {**self.family.defaults, **self.values}
        for name in filter(self.get, _NOT_MODELLED):
            raise ValueError(f"a model with {name} is not supported; {TRY_EMULATE}")
        if not is_wrapper(config) and (draft := _DRAFT_CLASS.search(str(config.get("architectures")))):
            raise ValueError(f"the architecture {draft[0]!r} is a speculative draft, which is not supported")
        if self.get("draft_vocab_size"):
            raise ValueError("a model with draft_vocab_size is a speculative draft, which is not supported")

    def get(self, name: str) -> Any:
        return self.values.get(name)

    def needed(self, name: str) -> Any:
        if self.get(name) is None:
            raise ValueError(f"the config lacks {name!r}")
        return self.get(name)

    def size(self, name: str) -> int:
        return self._whole(name, self.needed(name), least=1)

    def optional(self, *names: str) -> int:
        """The first of these that is not 0, null or absent; else 0."""
        return next((self._whole(name, self.get(name), least=0) for name in names if self.get(name)), 0)

    def _whole(self, name: str, value: Any, least: int) -> int:
        if type(value) is not int or not least <= value < (10**4 if "layers" in name else 10**8):
            raise ValueError(f"{name} is {value!r:.60}")
        return value

    def rotary_share(self) -> float:
        rope = self.get("rope_parameters")
        given = (rope.get("partial_rotary_factor") if isinstance(rope, dict) else None) or self.get(
            "partial_rotary_factor"
        )
        if given is not None and not (isinstance(given, int | float) and 0 < given <= 1):
            raise ValueError(f"partial_rotary_factor is {given!r:.60}")
        return given or 1

    def flag(self, name: str, otherwise: bool = False) -> bool:
        if self.get(name) not in (None, False, True):
            raise ValueError(f"{name} is neither true nor false")
        return otherwise if self.get(name) is None else bool(self.get(name))

    def of_layer(self, name: str, layer: int, meanings: Mapping[Any, Any]) -> Any:
        """What a list with an item for each layer says of this one, or None if there is no such list."""
        items = self.get(name)
        if not items:
            return None
        if not isinstance(items, list | str) or layer >= len(items):
            raise ValueError(f"{name} has no item for layer {layer}")
        if items[layer] not in meanings:
            raise ValueError(f"{items[layer]!r:.60} in {name} is not supported; {TRY_EMULATE}")
        return meanings[items[layer]]

"""Runs in the engine's Python, where transformers builds a model with no weights to show which layers are alike.

It takes the config on its input and the number of layers as its argument, and prints the `FirstLayers`.
"""

import json
import sys
from collections.abc import Hashable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from transformers import AutoConfig, AutoModel

from ledgerprobe.model.first_layers import first_layers
from ledgerprobe.model.settings import ConfigJson


def kinds_of(config: ConfigJson) -> list[Hashable]:
    try:
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            settings = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"):
            model = AutoModel.from_config(settings)  # type: ignore[no-untyped-call,unused-ignore]
        text = settings.get_text_config()
        depth = text.num_hidden_layers
    except Exception as error:
        raise ValueError(f"transformers cannot build it ({error})") from error
    stacks = [each for each in model.modules() if isinstance(each, torch.nn.ModuleList) and len(each) == depth]
    if not stacks:
        raise ValueError(f"transformers builds no list of its {depth} layers")
    layers = max(stacks, key=lambda stack: sum(parameter.numel() for parameter in stack.parameters()))
    lists = [
        items
        for name, items in sorted(text.to_dict().items())
        if isinstance(items, list) and len(items) == depth and _lists_kinds(name, items)
    ]
    return [(_form_of(layer), *(repr(items[at]) for items in lists)) for at, layer in enumerate(layers)]


def _lists_kinds(name: str, items: list[Any]) -> bool:
    """A list of tokens or of layers' numbers may happen to be as long as the model is deep."""
    return not name.endswith(("_id", "_ids")) and items != list(range(len(items)))


def _form_of(layer: torch.nn.Module) -> Hashable:
    """Its modules, with their parameters' shapes and their switches, such as whether attention slides or rotates."""
    return tuple(
        (name, type(module).__name__, tuple(each.shape for each in module.parameters(recurse=False)), _switches(module))
        for name, module in layer.named_modules()
    )


def _switches(module: Any) -> Hashable:
    return tuple(
        (name, value) for name, value in vars(module).items() if isinstance(value, bool) or _is_window(name, value)
    )


def _is_window(name: str, value: object) -> bool:
    return "window" in name and isinstance(value, int)


if __name__ == "__main__":
    print(json.dumps(first_layers(json.load(sys.stdin), int(sys.argv[1]), kinds_of)))

"""Cuts a model down to its first layers, and says which of them stands for each layer of the whole."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from ledgerprobe.model.settings import TEXT_SECTIONS, ConfigJson

_COUNTS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_PATTERN = "hybrid_override_pattern"  # a letter for each layer


class FirstLayers(NamedTuple):
    config: ConfigJson
    stand_ins: tuple[int, ...]  # for each layer of the whole model; empty if none could be left out


def first_layers(
    config: ConfigJson, at_least: int, kinds_of: Callable[[ConfigJson], Sequence[Hashable]]
) -> FirstLayers:
    """The fewest that will do. Their numbers stay, so a config's lists of modules and of layers still hold.

    `kinds_of` gives equal values for layers that are alike, and raises ValueError for a config that it cannot read.
    """
    layers = list(kinds_of(config))
    places = _places(layers)
    for count in range(at_least, len(layers)):
        started = {place: number for number, place in enumerate(_places(layers[:count]))}
        if started.keys() >= set(places):
            shallow = _cut(config, len(layers), count)
            with suppress(ValueError):
                if list(kinds_of(shallow)) == layers[:count]:  # Some models count a kind of layer from their end.
                    return FirstLayers(shallow, (*range(count - 1), *(started[at] for at in places[count - 1 :])))
    return FirstLayers(config, ())


def _places(layers: Sequence[Hashable]) -> list[Hashable]:
    """What a layer's launches depend on, beside its own kind.

    Engines fuse the end of the layer before with its start, and its own end with the final norm. The first of each
    kind may also work out what the others then share.
    """
    return [
        (own, layers[number - 1] if number else None, number == len(layers) - 1, own not in layers[:number])
        for number, own in enumerate(layers)
    ]


def _cut(section: ConfigJson, depth: int, count: int) -> ConfigJson:
    def cut(name: str, value: Any) -> Any:
        if name in (*TEXT_SECTIONS, "sparse_attention_config") and value:
            return _cut(value, depth, count)
        if name in _COUNTS and value == depth:
            return count
        has_item_for_each_layer = (isinstance(value, list) or name == _PATTERN) and len(value or ()) == depth
        return value[:count] if has_item_for_each_layer and not name.endswith(("_id", "_ids")) else value

    return {name: cut(name, value) for name, value in section.items()}

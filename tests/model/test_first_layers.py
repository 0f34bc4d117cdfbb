"""Which of a model's layers `emulate --layers` starts."""

import json
import os
from pathlib import Path

import pytest

from ledgerprobe.model.architecture import read_architecture
from ledgerprobe.model.first_layers import first_layers as with_any_kinds
from ledgerprobe.sources.config.reader import read_config
from tests.support.public_models import DEEPSEEK_V3, LLAMA_8B

CORPUS = Path(os.environ.get("LEDGERPROBE_CORPUS", "unset"))
PUBLISHED = sorted([*CORPUS.glob("configs/*.json"), *CORPUS.glob("model-directories/*/config.json")])
ALTERNATING = LLAMA_8B | {"sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"] * 16}


def first_layers(config, at_least):
    return with_any_kinds(config, at_least, lambda each: read_architecture(each).layers)


@pytest.mark.parametrize(
    ("config", "asked", "stand_ins"),
    [
        (LLAMA_8B, 1, (0, *[1] * 30, 2)),
        (LLAMA_8B, 5, (0, 1, 2, *[3] * 28, 4)),
        (ALTERNATING, 2, (0, 1, 2, *[3, 4] * 14, 5)),
        (DEEPSEEK_V3, 3, (0, 1, 2, 3, *[4] * 56, 5)),
    ],
)
def test_each_layer_has_a_stand_in_of_its_kind_and_place(config, asked, stand_ins):
    started = first_layers(config, asked)
    assert started.stand_ins == stand_ins
    assert started.config["num_hidden_layers"] == max(stand_ins) + 1


@pytest.mark.parametrize("asked", [32, 1000])
def test_asking_for_every_layer_scales_nothing(asked):
    assert first_layers(LLAMA_8B, asked) == (LLAMA_8B, ())


def test_a_last_layer_of_its_own_kind_needs_them_all():
    config = ALTERNATING | {"layer_types": ["sliding_attention"] * 31 + ["full_attention"]}
    assert first_layers(config, 3) == (config, ())


def test_only_lists_with_an_item_for_each_layer_are_cut():
    config = ALTERNATING | {"eos_token_id": list(range(32)), "rope_scaling": {"short_factor": [1.0] * 32}}
    cut = first_layers(config, 1).config
    assert cut == config | {"num_hidden_layers": 6, "layer_types": ALTERNATING["layer_types"][:6]}


@pytest.mark.parametrize("path", PUBLISHED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_published_models_layers_are_all_among_those_started(path):
    config = read_config(str(path))
    before = json.dumps(config)
    started = first_layers(config, 1)
    layers = read_architecture(started.config).layers
    assert len(layers) <= 12
    assert tuple(layers[number] for number in started.stand_ins) == read_architecture(config).layers
    assert json.dumps(config) == before

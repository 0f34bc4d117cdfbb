"""Which layers `emulate --layers` starts of a family that our own reader of configs does not know."""

import pytest

from ledgerprobe.launcher.weightless.layer_choice import choose_layers
from tests.support.engine_releases import python_of

pytestmark = pytest.mark.slow


def test_a_pattern_that_only_the_models_code_has_is_found():
    """Gemma 2 slides its window in every other layer, and this config does not say so."""
    chosen = choose_layers({"model_type": "gemma2", "num_hidden_layers": 26}, 1, str(python_of("vllm")))
    assert chosen == ({"model_type": "gemma2", "num_hidden_layers": 6}, (0, 1, 2, *[3, 4] * 11, 5))


def test_nothing_is_scaled_that_nobody_can_build():
    assert choose_layers({"model_type": "new", "num_hidden_layers": 26}, 3, str(python_of("vllm"))) is None

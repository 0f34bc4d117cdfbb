"""Chooses the layers that `emulate --layers` starts."""

import json
import subprocess

from ledgerprobe.launcher.environment import probed_environment
from ledgerprobe.model.architecture import read_architecture
from ledgerprobe.model.first_layers import FirstLayers, first_layers
from ledgerprobe.model.settings import ConfigJson

_SCRIPT = "ledgerprobe.launcher.weightless.built_layers"


def choose_layers(config: ConfigJson, at_least: int, python: str) -> FirstLayers | None:
    """None if nothing says which layers are alike. Our own reader serves the few that only an engine can build."""
    environment = probed_environment(None, None) | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [python, "-m", _SCRIPT, str(at_least)]
    built = subprocess.run(command, input=json.dumps(config), capture_output=True, text=True, env=environment)
    if built.returncode == 0:
        shallow, stand_ins = json.loads(built.stdout.splitlines()[-1])
        return FirstLayers(shallow, tuple(stand_ins))
    try:
        return first_layers(config, at_least, lambda each: read_architecture(each).layers)
    except ValueError:
        return None

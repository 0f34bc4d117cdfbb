"""Stands in for releases of vLLM that have dropped a name: vLLM itself still finds it, and the adapter does not."""

import os
import pkgutil
import sys
from types import ModuleType

_hidden = []


def _is_of_the_probe(module):
    """The module that makes up the emulated GPU's tokens is not, and without those no request would end."""
    return module.startswith("ledgerprobe") and module != "ledgerprobe_vllm.emulation"


def hide():
    """The name in HIDDEN_NAME, as `module:Class.attribute`, and no longer the one before it."""
    place, _, name = os.environ["HIDDEN_NAME"].rpartition(".")
    owner = pkgutil.resolve_name(place)
    _hidden[:] = [(owner, name)]
    kind = type("Module", (ModuleType,), {}) if isinstance(owner, ModuleType) else owner
    look_up = kind.__getattribute__

    def hiding(instance, attribute):
        is_hidden = attribute == name and _hidden == [(owner, name)]
        if is_hidden and _is_of_the_probe(sys._getframe(1).f_globals["__name__"]):
            raise AttributeError(f"{type(instance).__name__!r} object has no attribute {name!r}")
        return look_up(instance, attribute)

    kind.__getattribute__ = hiding
    if isinstance(owner, ModuleType):
        owner.__class__ = kind

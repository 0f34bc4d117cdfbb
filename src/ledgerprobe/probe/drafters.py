"""Joins a model and its drafters into one module, whose tensors the probe then maps."""

from typing import Any

from ledgerprobe.store.records.model import DRAFTER


def drafter_name(number: int) -> str:
    return f"{DRAFTER}er_{number}" if number else f"{DRAFTER}er"


def with_drafters(model: Any, *drafters: Any) -> Any:
    """Unless a drafter's tensors are mapped too, its weights and its whole cache pass for activations.

    The model's own modules keep their names, and a drafter that is None is left out.
    """
    import torch

    named = {drafter_name(number): drafter for number, drafter in enumerate(drafters) if drafter is not None}
    if not named:
        return model
    joined = torch.nn.Module()
    joined._parameters, joined._buffers, joined._modules = model._parameters, model._buffers, model._modules | named
    return joined

"""The engine settings that bear on each kind of finding."""

from collections.abc import Mapping

from ledgerprobe.engines import Remedy, installed_profiles
from ledgerprobe.ledger import plan

_FUSED_BY_COMPILING = ("norm", "residual", "activation", "uncommon_function", "rope", "qk_norm")
_FOR_PLAIN_PYTORCH = {
    "no_graphs": [Remedy('torch.compile(model, mode="reduce-overhead")')],
    **{cause: [Remedy("torch.compile(model)")] for cause in _FUSED_BY_COMPILING},
    "softmax": [Remedy("torch.nn.functional.scaled_dot_product_attention")],
}


def remedy(engine: str, cause: str, settings: Mapping[str, str]) -> str | None:
    """The first of the engine's remedies that is not in force already."""
    by_engine = {"pytorch": _FOR_PLAIN_PYTORCH, **{each.name: each.remedies for each in installed_profiles()}}
    is_built = settings.get("backend") == "tensorrt"  # whatever its recording was taken for
    for each in by_engine.get(plan.ENGINE if is_built else engine, {}).get(cause, ()):
        if each.only_if.items() <= settings.items() and settings.items().isdisjoint(each.unless.items()):
            return each.text
    return None

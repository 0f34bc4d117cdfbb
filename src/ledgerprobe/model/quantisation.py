"""Which of a checkpoint's modules are quantised, and to what. Each method has a config of its own."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ledgerprobe.model.dtypes import DTYPE_BYTES, dtype_bytes, dtype_name
from ledgerprobe.model.module_names import Matching, NameList, roots_in
from ledgerprobe.model.parts import Precision
from ledgerprobe.model.settings import ConfigJson, ModelSettings

BESIDE = "hf_quant_config"  # the key under which a config carries the file of that name
_EXCLUSIONS = ("ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers", "exclude")
_WITH_QUANTISED_INPUTS = ("fp8", "mxfp8", "int8", "nvfp4")
_GROUPED_INTEGERS = re.compile(r"(auto_)?(gptq|awq)(_marlin)?|moe_wna16|(intel/)?auto-round")
_MATCHING: dict[str, Matching] = {"compressed-tensors": "exact", "modelopt": "text", "awq": "text"}
_EVERY_LAYER = [r"re:.*\.\d+\."]
_EXPERTS = [r"re:.*\.experts\."]
_CLASSES = {"Linear": _EVERY_LAYER, "FusedMoE": _EXPERTS, "RoutedExperts": _EXPERTS, "Embedding": ["re:.*embed_tokens"]}


class _ModuleRule(NamedTuple):
    """A module follows the first that names it."""

    names: Sequence[str]
    precision: Precision | None  # None leaves it unquantised


def _unsupported(what: str) -> ValueError:
    return ValueError(f"the quantisation {what} is not supported; give --weight-dtype")


class Quantisation:
    """Raises ValueError, with the cause, for a method or an option that it does not know."""

    def __init__(self, settings: ModelSettings, plain_bytes: float, weight_dtype: str | None) -> None:
        self.plain = Precision(plain_bytes)
        self._beside = _unwrapped(settings.get(BESIDE) or {})
        self._config = config = _chosen(settings, self._beside)
        self._method = _method(config)
        if weight_dtype:
            rules = [_ModuleRule(_EVERY_LAYER, _of_dtype(weight_dtype))]
        else:
            rules = list(_rules(self._method, config)) if config else []
        excluded = [name for key in _EXCLUSIONS for name in _names(config, key)]
        self._roots = roots_in([*excluded, *(name for rule in rules for name in rule.names)])
        matching = _MATCHING.get(self._method, "parts")
        self._rules = [(NameList(names, matching), to) for names, to in (_ModuleRule(excluded, None), *rules)]
        self._is_unused = not weight_dtype and any(rule.precision for rule in rules)
        if self._named([f"{root}{table}" for root in self._roots for table in ("embed_tokens", "embeddings")]):
            raise _unsupported("of the embedding table")

    def _named(self, paths: Sequence[str]) -> Precision | None:
        precision = next((precision for names, precision in self._rules if names.has(paths)), None)
        self._is_unused &= precision is None
        return precision

    def of(self, paths: Sequence[str]) -> Precision:
        """`paths` are the names that one module goes by, from `layers` down."""
        return self._named([root + path for root in self._roots for path in paths]) or self.plain

    def of_head(self) -> Precision:
        roots = {"", *self._roots, *(re.sub(r"\b(model|backbone)\.$", "", root) for root in self._roots)}
        return self._named([f"{root}lm_head" for root in roots]) or self.plain

    def check_used(self) -> None:
        """Once every module has been asked about. A checkpoint that calls them otherwise would pass for unquantised."""
        if self._is_unused:
            raise ValueError(f"the quantisation {self._method!r} names no module that is known; give --weight-dtype")

    @property
    def block(self) -> int:
        """The inputs of a product that share a scale, where the checkpoint fixes that, and otherwise 1."""
        groups = (self._config.get("config_groups") or {}).values()
        sizes = []
        for scheme in (self._config, *(group.get("weights") or {} for group in groups if isinstance(group, dict))):
            sizes += [
                scheme.get("group_size"),
                *(scheme.get("weight_block_size") or scheme.get("block_structure") or ()),
            ]
        return max((size for size in sizes if type(size) is int and size > 0), default=1)

    @property
    def kv_bytes(self) -> float:
        return _kv_bytes(self._config) or self.plain.weight_bytes

    @property
    def unread_kv_dtype(self) -> str | None:
        """What the file beside the config says of the cache, where the config's own section is silent."""
        is_unread = _kv_bytes(self._beside) and not _kv_bytes(self._config)
        return str(self._beside.get("kv_cache_quant_algo", "fp8")).lower() if is_unread else None


def _unwrapped(config: Any) -> ConfigJson:
    """ModelOpt's older layout has its settings one level down."""
    if not isinstance(config, dict):
        raise ValueError(f"the quantisation config is {config!r:.40}, not an object")
    inner = config.get("quantization")
    return {"quant_method": "modelopt", **inner} if isinstance(inner, dict) else config


def _chosen(settings: ModelSettings, beside: ConfigJson) -> ConfigJson:
    if isinstance(mlx := settings.get("quantization"), dict) and "bits" in mlx:
        return {"quant_method": "mlx"}
    own = _unwrapped(settings.get("quantization_config") or settings.get("quantization") or {})
    if own.get("quant_algo") == "MIXED_PRECISION" and not own.get("quantized_layers"):
        return {**own, **beside}
    return own or beside


def _method(config: ConfigJson) -> str:
    method = str(config.get("quant_method") or "").lower()
    if "quant_algo" in config or method.startswith("modelopt"):
        return "modelopt"
    if not method and "config_groups" in config:
        return "compressed-tensors"
    return "awq" if "awq" in method else method.replace("compressed_", "compressed-")


def _names(config: ConfigJson, key: str) -> list[str]:
    names = config.get(key) or []
    if not (isinstance(names, list) and all(isinstance(name, str) for name in names)):
        raise ValueError(f"the quantisation's {key} is not a list of names")
    return names


def _rules(method: str, config: ConfigJson) -> Iterator[_ModuleRule]:
    if method == "modelopt":
        yield from _modelopt_rules(config)
    elif method == "compressed-tensors":
        if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise _unsupported(repr(sparse))
        yield from _group_rules(config)
    elif _GROUPED_INTEGERS.fullmatch(method):
        yield from _integer_rules(config)
    elif method in ("mxfp4", "gpt_oss_mxfp4"):
        yield _ModuleRule(_EXPERTS, _of_dtype("mxfp4"))
    elif method in ("fp8", "fbgemm_fp8", "w4afp8"):
        if method == "w4afp8":
            yield _ModuleRule(_EXPERTS, Precision(_element_bytes({"bits": 4, "group_size": 128, **config}), 1))
        elif experts := config.get("store_dtype") or config.get("expert_dtype"):
            yield _ModuleRule(_EXPERTS, _of_dtype("mxfp4" if experts == "fp4" else experts))
        yield _ModuleRule(_EVERY_LAYER, _of_dtype("fp8"))
    elif method in DTYPE_BYTES:
        yield _ModuleRule(_EVERY_LAYER, _of_dtype(method))
    else:
        raise _unsupported(repr(method) if method else f"with {', '.join(list(config)[:3])} and no quant_method")


def _of_dtype(name: str) -> Precision:
    size = dtype_bytes(name)
    return Precision(size, size if dtype_name(name) in _WITH_QUANTISED_INPUTS else None)


def _element_bytes(scheme: ConfigJson) -> float:
    """With a scale and any zero point for each group. Those of a whole row, block or tensor are left out."""
    bits, group = scheme.get("num_bits") or scheme.get("bits"), scheme.get("group_size") or -1
    if type(bits) is not int or not 1 <= bits <= 32 or type(group) is not int:
        raise _unsupported(f"to {bits!r:.20} bits in groups of {group!r:.20}")
    scale_bytes = 1 if scheme.get("type") == "float" else 2
    has_zeros = bool(scheme.get("zero_point")) or False in (scheme.get("sym"), scheme.get("symmetric"))
    return bits / 8 + ((scale_bytes + bits / 8 * has_zeros) / group if group > 0 and bits < 16 else 0)


def _group_rules(config: ConfigJson) -> Iterator[_ModuleRule]:
    """A target that names a module comes before one that names its class."""
    by_class = []
    for name, group in (config.get("config_groups") or {}).items():
        if not isinstance(group, dict):
            raise _unsupported(f"preset {name!r:.40}")
        if group.get("weights"):
            inputs = group.get("input_activations")
            precision = Precision(_element_bytes(group["weights"]), _element_bytes(inputs) if inputs else None)
            targets = _names(group, "targets") or ["Linear"]
            by_class += [_ModuleRule(_CLASSES[target], precision) for target in targets if target in _CLASSES]
            yield _ModuleRule([target for target in targets if target not in _CLASSES], precision)
    yield from sorted(by_class, key=lambda rule: rule.names is _EVERY_LAYER)


def _modelopt_rules(config: ConfigJson) -> Iterator[_ModuleRule]:
    if not config.keys() & {"quant_algo", "config_groups", "quantized_layers"}:
        raise _unsupported("'modelopt' with no quant_algo")
    algorithm = str(config.get("quant_algo") or "NO_QUANT").upper()
    groups = list((config.get("config_groups") or {}).values())
    if listed := config.get("quantized_layers"):
        alike = defaultdict(list)
        for name, own in listed.items():
            alike[own["quant_algo"].upper(), own.get("group_size")].append(name)
        yield from (_ModuleRule(names, _of_algorithm(*kind)) for kind, names in alike.items())
    elif len(groups) > 1 or (groups and algorithm in ("MIXED_PRECISION", "NO_QUANT")):
        yield from _group_rules(config)
    else:
        scheme = {**((groups[0].get("weights") or {}) if groups else {}), **config}
        # An export that lists what it left out lists the head too, unless it quantised that.
        head = ["lm_head"] if any(map(config.get, _EXCLUSIONS)) else []
        yield _ModuleRule([*_EVERY_LAYER, *head], _of_algorithm(algorithm, scheme.get("group_size")))


def _of_algorithm(name: str, group: Any) -> Precision | None:
    """By ModelOpt's names, such as FP8, W4A16_NVFP4 and W4A8_AWQ."""
    if name in ("NO_QUANT", "NONE", "BF16"):
        return None
    if named := re.search(r"^FP8|NVFP4|MXFP[48]", name):
        weights = dtype_bytes(named[0])
    elif bits := re.match(r"(?:W|INT)([48])", name):
        is_grouped = re.search("AWQ|GPTQ|PER_GROUP|PB_WO", name)
        weights = _element_bytes({"bits": int(bits[1]), "group_size": (group or 128) if is_grouped else None})
    else:
        raise _unsupported(repr(name))
    if re.search("A8|^INT8(_SQ)?$", name):
        return Precision(weights, 1)
    return Precision(weights, weights if named and "A16" not in name else None)


def _integer_rules(config: ConfigJson) -> Iterator[_ModuleRule]:
    """GPTQ, AWQ and AutoRound, whose `dynamic` and `extra_config` give some modules settings of their own."""
    if config.get("data_type", "int") != "int":
        raise _unsupported(f"to {config['data_type']!r:.40}")
    usual = {"bits": config.get("w_bit"), "group_size": config.get("q_group_size"), **config}
    head = ["lm_head"] if config.get("lm_head") is True else []
    out_of_reach = "embed" if head else "embed|lm_head"
    for pattern, own in (config.get("dynamic") or {}).items():
        precision = None if pattern.startswith("-:") else Precision(_element_bytes({**usual, **own}))
        yield _ModuleRule([f"re:(?!.*({out_of_reach}))(?:{re.sub('^[+-]:', '', pattern)})"], precision)
    alike = defaultdict(list)
    for name, own in (config.get("extra_config") or {}).items():
        alike[_element_bytes({**usual, **own})].append(("re:" if re.search(r"\.\*|[\\[(]", name) else "") + name)
    yield from (_ModuleRule(names, Precision(size) if size < 2 else None) for size, names in alike.items())
    blocks = config.get("modules_in_block_to_quantize") or []
    only = [name for block in blocks for name in ([block] if isinstance(block, str) else block)]
    if only and not any("experts" in name for name in only):
        only += _EXPERTS
    yield _ModuleRule([*(only or _EVERY_LAYER), *head], Precision(_element_bytes(usual)))


def _kv_bytes(config: ConfigJson) -> float | None:
    scheme = config.get("kv_cache_scheme") or config.get("kv_cache_quant_algo") or "none"
    if isinstance(scheme, dict):
        scheme = {8: "fp8", 4: "nvfp4"}.get(scheme.get("num_bits", 8), f"{scheme.get('num_bits')} bits")
    name = str(scheme).lower()
    if name in ("none", "no_quant", "auto"):
        return None
    if name not in DTYPE_BYTES:
        raise ValueError(f"the KV cache's quantisation {scheme!r:.40} is not supported; give --kv-dtype")
    return DTYPE_BYTES[name]

"""Short names of kernels, for people to read. What programs read keeps the names as they were recorded."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import takewhile, zip_longest
from operator import eq
from typing import NamedTuple

from pydemumble import demangle

from ledgerprobe.store.records.program import COMBO

LONGEST_NAME = 56  # in a terminal's table
ROOMY_NAME = 96
_LONGEST_READ = 8192
_LAUNCHED = " > "  # between an operator and its kernels
_NOISE = re.compile(
    r"^(?:void |(?:std::)?enable_if<.*?>::type )|\(anonymous namespace\)::|<unnamed>::|\((?:bool|(?:unsigned )?int)\)"
)
_FUNCTION = re.compile(r"((?!\d)(?:\w+::)*\w+)(?:[<(][^/]*)?")  # TensorRT's layers have paths in their brackets
_OPERATOR = re.compile(r"\w+::[\w.]+")
_WORD = re.compile(r"(?:\w+::)*(-?\w+)")
# These only launch the class that they are given, which says what the kernel is.
_WRAPPER = re.compile(r"device_kernel|Kernel2?|kentry|enable_sm\w+|-?\d+\w*")
# These do whatever their functor does.
_GENERIC = re.compile(r"elementwise|^reduce_kernel$|^multi_tensor_apply")
_FUNCTOR = re.compile(
    r"(?!gpu_|_cuda_|[AB]Unary|BinaryFunctor|ReduceOp$)\w+(Functor\w*|Ops?|_functor|_kernel(_cuda|_impl)?|_cuda_out)"
)
# CuTe's Python kernels spell out their module, their class and then every argument.
_CUTE_CLASS = re.compile(r"kernel_cutlass_kernel_[a-z0-9_]*([A-Z]\w*?)_object_at_")


class _ParsedName(NamedTuple):
    head: str
    details: tuple[str, ...]  # what may tell it from another with that head, in order


def kernel_name(name: str, longest: int = ROOMY_NAME) -> str:
    """For a kernel that is shown alone."""
    return _cut(_parse(name).head, longest)


def kernel_names(
    names: Iterable[str], longest: int = LONGEST_NAME, symbols: Mapping[str, Sequence[str]] | None = None
) -> dict[str, str]:
    """No two are alike: those that would be also get the first template arguments, or parts, in which they differ."""
    parsed = {name: _parse(name, tuple((symbols or {}).get(name, ()))) for name in sorted(set(names))}
    hints: dict[str, list[str]] = {name: [] for name in parsed}

    def label(name: str) -> str:
        hint = f" [{_cut(','.join(hints[name]), longest // 2)}]" if hints[name] else ""
        return _cut(parsed[name].head, longest - len(hint)) + hint

    for _ in range(3):
        for tied in _ties(parsed, label):
            columns = zip_longest(*(parsed[name].details for name in tied), fillvalue="")
            differing = next((column for column in columns if len(set(column)) > 1), ())
            for name, word in zip(tied, differing, strict=False):
                if word:
                    hints[name].append(word)
    labels = {name: label(name) for name in parsed}
    counts = Counter(labels.values())
    for number, name in enumerate((name for name in parsed if counts[labels[name]] > 1), 1):
        labels[name] = f"{_cut(labels[name], longest - len(f' #{number}'))} #{number}"
    return labels


@lru_cache(maxsize=4096)
def readable_symbol(name: str) -> str:
    """A kernel's function with its template arguments, and without its parameters."""
    name = _demangled(name)
    if not _FUNCTION.fullmatch(name):
        return name
    depth = 0
    for at, character in enumerate(name):
        if character == "(" and depth == 0:
            return name[:at]
        depth += (character == "<") - (character == ">")
    return name


def launch_title(operator: str, symbols: Sequence[str]) -> str:
    """An operator is followed by its kernels, unless it is one itself."""
    heads = list(dict.fromkeys(_parse_kernel(symbol).head for symbol in symbols))
    if not heads or not _OPERATOR.fullmatch(operator) or operator in symbols:
        return operator
    return f"{operator}{_LAUNCHED}{', '.join(heads)}"


def where_they_differ(one: str, other: str) -> tuple[str, str]:
    """Two lists, such as template arguments, without most of what they begin and end with alike."""
    lists = one.split(", "), other.split(", ")
    shortest = min(map(len, lists))
    start = sum(takewhile(bool, map(eq, *lists)))
    end = min(sum(takewhile(bool, map(eq, *map(reversed, lists)))), shortest - start)
    start, end = max(start - 1, 0), max(end - 1, 0)  # One item on each side shows the place.
    first, second = (
        _cut(", ".join(["…"] * bool(start) + own[start : len(own) - end] + ["…"] * bool(end)), ROOMY_NAME)
        for own in lists
    )
    return first, second


def _demangled(name: str) -> str:
    name = name[:_LONGEST_READ]
    name = (name.startswith("_Z") and name.isascii() and demangle(name)) or name
    return _NOISE.sub("", name[:_LONGEST_READ])


def _ties(names: Iterable[str], label: Callable[[str], str]) -> list[list[str]]:
    alike = defaultdict(list)
    for name in names:
        alike[label(name)].append(name)
    return [tied for tied in alike.values() if len(tied) > 1]


def _cut(name: str, longest: int) -> str:
    if len(name) > longest and _LAUNCHED in name:
        name = name.partition(_LAUNCHED)[2]  # the kernels say more than their operator
    elif len(name) > longest and re.fullmatch(r"\w+<\w+>", name):
        name = "…" + name[name.index("<") :]  # and a functor says more than its loop
    return name if len(name) <= longest else name[: longest - 1] + "…"


@lru_cache(maxsize=4096)
def _parse(name: str, symbols: tuple[str, ...] = ()) -> _ParsedName:
    plain, combo = name.removesuffix(COMBO), COMBO * name.endswith(COMBO)
    operator, launched, kernels = plain.partition(_LAUNCHED)
    if launched and _FUNCTION.fullmatch(operator) and "<" not in operator:
        parts = [_parse_kernel(kernel) for kernel in symbols or kernels.split(", ")]
        heads = ", ".join(dict.fromkeys(part.head for part in parts))
        details = (operator.rpartition("::")[2], *(word for part in parts for word in part.details))
        return _ParsedName(f"{operator}{_LAUNCHED}{heads}{combo}", details)
    kernel = _parse_kernel(symbols[0] if symbols and "::" in plain else plain)
    # An operator keeps its namespace, since `add` or `fwd` alone says little.
    is_operator = not symbols and re.fullmatch(r"\w+::\w+", plain)
    return _ParsedName((plain if is_operator else kernel.head) + combo, kernel.details)


def _parse_kernel(name: str) -> _ParsedName:
    name = _demangled(name)
    if not (function := _FUNCTION.fullmatch(name)):
        return _ParsedName(name, tuple(re.findall(r"[^\W_]+", name)))
    *namespaces, head = function[1].split("::")
    arguments = _WORD.findall(name, function.end(1))
    if _WRAPPER.fullmatch(head):
        head = next((word for word in arguments if not _WRAPPER.fullmatch(word)), head)
    elif _GENERIC.search(head):
        head += next((f"<{word}>" for word in _functors(arguments)), "")
        head = head.replace("_kernel<", "<")
    elif head == "kernel":
        head = "::".join((*namespaces[-1:], head))
    details = (*head.split("_"), *arguments, *reversed(namespaces))
    return _ParsedName(cute[1] if (cute := _CUTE_CLASS.match(head)) else head, details)


def _functors(words: Sequence[str]) -> Iterator[str]:
    return (re.sub(r"(_kernel)?(_cuda|_impl)?(_out)?$", "", word) for word in words if _FUNCTOR.fullmatch(word))

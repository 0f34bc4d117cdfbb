"""Bases for the plain data that an engine's process loads."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:  # Python 3.10 lacks it, and only the type checker reads it

    def dataclass_transform(**_options: bool) -> object:
        return lambda cls: cls


class _Data:
    """`dataclass` compiles up to six methods for each class, which is a fifth of the probe's import time."""

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or else one is worked out, slowly
        if _Data not in cls.__bases__:
            dataclass(cls, eq=False, repr=False, match_args=False)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"


@dataclass_transform(frozen_default=True)
class Record(_Data):
    """Makes a subclass a dataclass, which the type checker holds frozen."""

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))


@dataclass_transform()
class MutableRecord(_Data):
    """Makes a subclass a dataclass."""

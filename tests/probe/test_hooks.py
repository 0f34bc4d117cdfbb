"""`Hooks`, through which an adapter wraps an engine's calls."""

from contextlib import contextmanager

import pytest

from ledgerprobe.adapter import Hooks


class Engine:
    def divide(self, a, b=1):
        return a / b

    @classmethod
    def build(cls):
        return cls()

    @contextmanager
    def block(self):
        yield "entered"


class Subclass(Engine):
    pass


def fail(*_args, **_kwargs):
    raise RuntimeError("ours")


def test_callbacks_that_all_fail_change_neither_results_nor_exceptions():
    engine, failures = Engine(), []
    hooks = Hooks(lambda error: fail(failures.append(error)))
    hooks.add(engine, "divide", fail, fail, fail)
    assert engine.divide(6, b=2) == 3
    with pytest.raises(ZeroDivisionError):
        engine.divide(6, 0)
    assert list(map(str, failures)) == ["ours"] * 4


def test_a_call_is_hooked_once_and_what_is_absent_is_named():
    engine, hooks, seen = Engine(), Hooks(), []
    for _ in range(2):
        assert hooks.add(engine, "divide", after=lambda *args, **kwargs: seen.append((args, kwargs)))
    engine.divide(6, b=2)
    assert seen == [((3, 6), {"b": 2})]
    assert (hooks.add(engine, "gone"), hooks.add(None, "lost"), hooks.missing) == (False, False, ["gone", "lost"])


def test_a_class_method_still_gets_the_class_that_it_is_called_on():
    hooks, held, seen = Hooks(), vars(Engine)["build"], []
    hooks.add(Engine, "build", seen.append)
    assert (type(Subclass.build()), seen) == (Subclass, [Subclass])
    hooks.remove()
    assert vars(Engine)["build"] is held


def test_removing_hooks_leaves_a_later_wrapper_of_someone_elses():
    engine, ours, theirs, seen = Engine(), Hooks(), Hooks(), []
    ours.add(engine, "divide")
    ours.add(engine, "block")
    theirs.add(engine, "divide", seen.append)
    ours.remove()
    assert (engine.divide(4), seen, list(vars(engine))) == (4, [4], ["divide"])


def test_callbacks_can_run_around_a_with_block():
    engine, seen = Engine(), []
    callbacks = (lambda: seen.append("before"), lambda _: seen.append("after"), lambda error: seen.append(type(error)))
    Hooks().add(engine, "block", *callbacks, around_block=True)
    with engine.block() as value:
        seen.append(value)
    with pytest.raises(KeyError), engine.block():
        raise KeyError
    assert seen == ["before", "entered", "after", "before", KeyError]

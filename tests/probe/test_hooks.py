"""`Hooks`, through which an adapter wraps an engine's calls."""

import asyncio
import copy
import inspect
import pickle
from contextlib import contextmanager
from functools import cached_property

import pytest
import torch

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

    async def answer(self, seen, divisor):
        await asyncio.sleep(0)
        seen.append("body")
        return 6 / divisor

    def stream(self):
        yield 1

    @property
    def sampler(self):
        return abs

    @cached_property
    def size(self):
        return 4

    limit, layer, kind = 8, torch.nn.Identity(), dict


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


def test_hooks_that_are_removed_at_a_failure_report_no_other_of_the_same_call():
    engine, failures = Engine(), []
    hooks = Hooks(lambda error: (failures.append(error.args), hooks.remove()))
    hooks.add(engine, "divide", lambda _: {}["before"], lambda *_: {}["after"])
    assert (engine.divide(4), failures) == (4, [("before",)])


def test_callbacks_can_run_around_a_with_block():
    engine, seen = Engine(), []
    callbacks = (lambda: seen.append("before"), lambda _: seen.append("after"), lambda error: seen.append(type(error)))
    Hooks().add(engine, "block", *callbacks, around_block=True)
    with engine.block() as value:
        seen.append(value)
    with pytest.raises(KeyError), engine.block():
        raise KeyError
    assert seen == ["before", "entered", "after", "before", KeyError]


def test_callbacks_run_around_a_coroutines_body():
    engine, seen = Engine(), []
    callbacks = (
        lambda *_: seen.append("before"),
        lambda result, *_: seen.append(result),
        lambda _: seen.append("error"),
    )
    Hooks().add(engine, "answer", *callbacks)
    assert inspect.iscoroutinefunction(engine.answer)
    assert asyncio.run(engine.answer(seen, 2)) == 3
    with pytest.raises(ZeroDivisionError):
        asyncio.run(engine.answer(seen, 0))
    assert seen == ["before", "body", 3, "before", "body", "error"]


@pytest.mark.parametrize("name", ["sampler", "size", "stream", "limit", "layer", "kind"])
@pytest.mark.parametrize("on_class", [True, False])
def test_what_is_no_plain_function_is_refused_by_name_and_left_alone(capsys, name, on_class):
    engine, hooks, held = Engine(), Hooks(), dict(vars(Engine))
    assert not hooks.add(Engine if on_class else engine, name, fail)
    assert (vars(engine), dict(vars(Engine)), hooks.missing) == ({}, held, [name])
    assert f"{name} cannot be hooked, as it is " in capsys.readouterr().err


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_hooked_model_uses_its_own_weights_and_is_not_hooked(duplicate):
    model, ones, seen = torch.nn.Linear(2, 1, bias=False), torch.ones(2), []
    torch.nn.init.ones_(model.weight)
    for hooks in (Hooks(), Hooks()):
        hooks.add(model, "forward", seen.append)
    other = duplicate(model)
    torch.nn.init.zeros_(other.weight)
    assert (other(ones).item(), len(seen)) == (0, 0)
    assert (model(ones).item(), len(seen)) == (2, 2)


def test_a_hook_rests_while_its_collection_is_empty():
    class Scheduler:
        def schedule(self, batch):
            return batch

    scheduler, waiting, seen = Scheduler(), set(), []
    Hooks().add(scheduler, "schedule", after=lambda result, _batch: seen.append(result), only_while=waiting)
    results = [scheduler.schedule(1), waiting.add("a"), scheduler.schedule(2), waiting.clear(), scheduler.schedule(3)]
    assert (results[::2], seen) == ([1, 2, 3], [2])

"""What we rely on in torch's functional collectives."""

import importlib
import inspect

from bench.probe.private.functional_collectives import KINDS, MODULE


def test_each_kind_has_a_function_that_takes_its_tensor_first():
    module = importlib.import_module(MODULE)
    functions = {name: getattr(module, name) for name in KINDS if hasattr(module, name)}
    assert {KINDS[name] for name in functions} == set(KINDS.values())
    assert {next(iter(inspect.signature(f).parameters)) for f in functions.values()} == {"self"}

"""torch's private names for its table of kernels do what the simulated GPUs rely on."""

import pytest
import torch

from bench.probe.private import dispatcher


@pytest.fixture
def library():
    library = torch.library.Library("lockstep_test", "DEF")
    library.define("twice(Tensor values) -> Tensor")
    library.impl("twice", lambda values: 2 * values, "CPU")
    yield library
    library._destroy()


def test_the_table_says_who_serves_an_operation(library):
    name = "lockstep_test::twice"
    assert name in dispatcher.operations_with_kernel("CPU")
    assert name not in dispatcher.operations_with_kernel("CUDA")
    assert [dispatcher.can_run(each, "CUDA") for each in (name, "aten::linear")] == [False, True]
    assert [dispatcher.is_written_in_python(each, "CPU") for each in (name, "aten::mm")] == [True, False]


def test_a_kernel_can_be_called_by_its_name_or_directly(library):
    one = torch.ones(1)
    assert dispatcher.operation("lockstep_test::twice")(one) == 2
    assert dispatcher.operation("add.Scalar")(one, 2) == 3
    assert dispatcher.present_kernel("lockstep_test::twice", "CPU")(one) == 2
    assert dispatcher.composite_kernel("square")(3 * one) == 9


def test_cudnn_is_disabled_for_a_while():
    with dispatcher.cudnn_disabled():
        assert not torch.backends.cudnn.enabled
    assert torch.backends.cudnn.enabled

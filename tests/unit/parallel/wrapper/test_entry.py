"""What `bench.parallelize` cannot take is refused before any rank waits for another."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import bench


def sgd(model):
    return torch.optim.SGD(model.parameters())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "bucket"}, "Did you mean backend=bucketed"),
        ({"bucket": 4}, "Did you mean bucket_mb"),
        ({"bucket_mb": "4"}, "Use a number from"),
        ({"bucket_mb": float("nan")}, "Use a number from"),
        ({"cross_barrier": 1}, "Use one of: 'auto', True, False"),
        ({"colocate": True}, "has no setting colocate"),
        ({"device_ids": [0]}, "needs no device_ids"),
        ({"reduction": "exact"}, "Use one of: 'native'"),
        ({"reduction": "ordered", "compression": "fp16"}, "does not go with"),
    ],
)
def test_a_wrong_setting_is_named_with_its_fix(settings, message):
    model = nn.Linear(1, 1)
    with pytest.raises(bench.BadInput, match=message):
        bench.parallelize(model, sgd(model), **settings)
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.LazyLinear(1), "weight is lazy"),
        (lambda: nn.Linear(1, 1).requires_grad_(False), "nothing to train"),
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1, device="meta")), "lies on cpu and meta"),
        (lambda: nn.Linear(1, 1, device="meta"), "is on meta"),
        (lambda: nn.DataParallel(nn.Linear(1, 1)), "already a DataParallel"),
        (lambda: nn.ParameterList([torch.eye(2).to_sparse()]), "a sparse parameter"),
    ],
)
def test_a_model_that_cannot_be_replicated_is_refused(make, message):
    model = make()
    with pytest.raises(bench.BadInput, match=message):
        bench.parallelize(model, sgd(model))


def test_the_arguments_must_be_a_model_and_its_own_optimizer():
    model = nn.Linear(1, 1)
    for arguments, message in [
        ((sgd(model), model), "an nn.Module first, not a SGD"),
        ((model, torch.optim.SGD), "an optimizer or a list of them second"),
        ((model, [sgd(model), sgd(nn.Linear(1, 1))]), "holds none of the model's parameters"),
    ]:
        with pytest.raises(bench.BadInput, match=message):
            bench.parallelize(*arguments)

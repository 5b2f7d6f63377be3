"""`check` reports every independent mistake of a script, with a remedy that suits it, and owns its faults."""

import pytest
from support import exhaustive

SEVERAL = """
    import torch, torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)  # one seed for all ranks
    x = torch.randn(96, 10, 6)
    data = TensorDataset(x, torch.arange(10) < torch.randint(1, 11, (96, 1)))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))  # and no set_epoch
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for epoch in range(3):
        for x, is_token in loader:
            noise = torch.randn_like(x)
            with torch.autocast("cpu", torch.bfloat16, enabled={short}):
                errors = (model(x + noise).float() - noise).square().mean(-1)
            optimizer.zero_grad()
            ({loss}).backward()
            optimizer.step()
"""
DATA = {"shared_randomness", "order_repeats"}


def causes(record):
    return [str(finding.cause) for finding in record.findings]


def test_each_of_three_mistakes_gets_its_finding_and_its_remedy(check):
    script = SEVERAL.format(short=False, loss="errors[is_token].mean()")
    status, record, printed = check("steps=4 device=cpu -- train.py", script)
    assert (status, causes(record)) == (3, ["unequal_weighting", "shared_randomness", "order_repeats"]), (
        printed
    )
    for finding, remedy in zip(record.findings, ["mean count", "seed", "set_epoch"], strict=True):
        assert remedy in finding.message
        assert finding.message in printed


@pytest.mark.exhaustive
def test_the_launch_in_float32_finds_a_gradients_mistake_behind_those_of_the_data(check):
    script = SEVERAL.format(short=True, loss="errors.mean() * (1 + 0.004 * (world - 1))")
    status, record, printed = check("steps=4 device=cpu -- train.py", script)
    assert (status, set(causes(record))) == (3, {*DATA, "gradient_scale"}), printed
    assert record.findings[-1].figures["factor"] == pytest.approx(1.004, abs=1e-4)


LOOP = """
    import torch, torch.distributed as dist, torch.distributed.nn, toy
    from torch import nn
    from torch.nn.parallel import DistributedDataParallel as DDP
    toy.start()
    rank, world = dist.get_rank(), dist.get_world_size()
    net = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    {before}
    model = DDP(net)
    {after}

    def gathered(mine):
        parts = [torch.empty_like(mine) for _ in range(world)]
        dist.all_gather(parts, mine.detach())
        parts[rank] = mine
        return torch.cat(parts)

    def with_gradient(mine):
        return torch.cat(torch.distributed.nn.all_gather(mine))

    def tied(features):
        return (features @ features.T).logsumexp(1).mean()

    for x, y in toy.batches():
        optimizer.zero_grad()
        ({loss}).backward()
        optimizer.step()
"""
RESUMES = (
    "[optimizer.state[p].update(step=torch.tensor(9.0), exp_avg=p.data / 9, exp_avg_sq=p.data**2) "
    "for p in net.parameters() if rank == 0]"
)
IN_ANOTHER_ORDER = (
    "[net.register_buffer(name, torch.full((6,), 2.0 + (name == 'b'))) for name in ('ab', 'ba')[rank]]; "
    "net.register_forward_pre_hook(lambda _, x: x[0] * net.a + net.b)"
)
UNTIED = "net.append(nn.Linear(4, 4)).append(nn.Linear(4, 4)); net[4].weight = net[3 + (world > 1)].weight"
NEW_OPTIMIZER = "optimizer = torch.optim.SGD(net.parameters(), lr=0.1)"


@pytest.mark.parametrize(
    ("parts", "cause", "said", "unsaid"),
    [
        exhaustive({"loss": "tied(model(x))"}, "coupled_samples", "Gather or all-reduce", "does call"),
        exhaustive(
            {"loss": "tied(with_gradient(model(x))) + tied(model(x))"},
            "coupled_samples",
            "does call all_gather (train.py:",
            "torch.distributed.nn",
        ),
        exhaustive({"loss": "tied(gathered(model(x)))"}, "gradient_scale", "No gradient goes back", "a sum"),
        exhaustive(
            {"loss": "world * tied(with_gradient(model(x)))"}, "gradient_scale", "Leave it out", "summed"
        ),
        exhaustive({"loss": "model.module(x).square().mean()"}, "not_reduced", "its .module", "no_sync"),
        exhaustive({"after": "net[0].bias.data += rank"}, "replicas_differ", "afterwards", "Broadcast the"),
        exhaustive({"before": RESUMES}, "optimizer_update", "optimizer has no state", "changes weights"),
        exhaustive({"before": IN_ANOTHER_ORDER}, "buffers_differ", "in another order", "contrastive"),
        exhaustive(
            {"before": UNTIED, "after": NEW_OPTIMIZER}, "parameters_differ", "one process lacks", "rank 1"
        ),
    ],
)
def test_one_mistake_is_one_finding_whose_remedy_knows_the_script(check, parts, cause, said, unsaid):
    script = LOOP.format(**{"before": "", "after": "", "loss": "model(x).square().mean()"} | parts)
    status, record, printed = check("steps=6 device=cpu -- train.py", script)
    assert (status, causes(record)) == (3, [cause]), printed
    assert (said in record.finding.message, unsaid in record.finding.message) == (True, False), printed


BREAKS_OUR_MODE = (
    "from bench.verify.twin import operations; operations.Operations._handlers = property(lambda _: None)"
)


@pytest.mark.parametrize(
    ("parts", "status", "said"),
    [
        exhaustive({"after": BREAKS_OUR_MODE}, 5, "unchecked: Lockstep's own code failed in rank"),
        exhaustive({"loss": "(model(x) + x).mean()"}, 1, "must match the size of tensor"),
    ],
)
def test_an_error_with_one_of_our_frames_innermost_is_ours_only_if_it_arose_there(check, parts, status, said):
    script = LOOP.format(**{"before": "", "after": "", "loss": "model(x).square().mean()"} | parts)
    found, _, printed = check("steps=3 device=cpu -- train.py", script)
    assert (found, said in printed) == (status, True), printed

"""`python -m bench contract` runs a backend on three ranks, with gradients whose mean is known by hand.

Each rank drives the backend's engine through a few steps of a tiny model, and sends what it finds for each
clause of the contract. The launcher compares that with the values that are written down here.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from bench.config.schema import Config
from bench.config.validate import resolve_layout
from bench.errors import BadInput
from bench.harness.gathering import Gatherer
from bench.launch.deployment import Launcher, process_group
from bench.launch.prepare import prepare
from bench.launch.processes import WorkerPipe
from bench.launch.spec import RunSpec
from bench.launch.supervision import ProcessFailure
from bench.parallel.gradients import trainable
from bench.records.schema import Claim
from bench.system.collectives import barrier

RANKS = 3
RATE = 0.5
_LONGEST_WAIT = 30
_START = "every rank starts from rank 0's parameters, frozen ones too"
_BUFFERS = "each step's first forward pass sees rank 0's buffers"
_UPDATE = "the optimizer applies each gradient once"


@dataclass(frozen=True)
class _Clause:
    """One step, and the clause of the contract that it tests."""

    text: str
    # Each rank's micro-batches: the input, and whether the optional parameter is used.
    batches: list[list[tuple[int, bool]]]
    means: list[float | None]  # the gradients of the two parameters that train


_CLAUSES = [
    _Clause("each gradient is the mean over the ranks", [[(3, True)], [(6, True)], [(9, True)]], [6, 6]),
    _Clause(
        "micro-batches add up, and a gradient that some ranks lack counts as zero there",
        [[(3, False), (6, False)], [(12, True), (3, False)], [(-6, False)]],
        [6, 4],
    ),
    _Clause("a gradient that no rank has stays None", [[(24, False)], [(3, False)], []], [9, None]),
    _Clause("a rank without a micro-batch still takes part", [[(6, True)], [], []], [2, 2]),
]
# For a backend that needs all ranks to use the same parameters.
_REGULAR_CLAUSES = [
    _CLAUSES[0],
    _Clause("micro-batches add up", [[(3, True), (6, True)], [(12, True), (3, True)], [(-6, True)]], [6, 6]),
    _Clause("ranks may have unequal numbers of them", [[(24, True)], [(3, True)], []], [9, 9]),
    _CLAUSES[3],
]


def _clauses(spec: RunSpec) -> list[_Clause]:
    return _CLAUSES if spec.backend.takes_unused else _REGULAR_CLAUSES


class _KnownGradients(nn.Module):
    """A model in which each used parameter's gradient is the input, and a buffer adds up the inputs."""

    total: Tensor

    def __init__(self, rank: int) -> None:
        super().__init__()
        self.always = nn.Parameter(torch.full((2, 3), 1.0 + rank))
        self.optional = nn.Parameter(torch.ones(5))
        self.frozen = nn.Parameter(torch.full((1,), 7.0 + rank), requires_grad=False)
        self.register_buffer("total", torch.tensor(100 * rank))
        self.totals: list[int] = []  # the buffer as each forward pass found it

    def forward(self, value: int, use_optional: bool) -> Tensor:
        self.totals.append(int(self.total))
        self.total += value
        return value * (self.always.sum() + (self.optional.sum() if use_optional else 0))


def contract_claims(config: Config) -> list[Claim]:
    """Run the backend that `config` names, and return each clause with whether it holds."""
    if config.nodes is None and config.nproc_per_node is None:
        config = replace(config, nodes=RANKS)
    config = resolve_layout(replace(config, device="cpu", timeout=min(config.timeout, _LONGEST_WAIT)))
    if config.world_size != RANKS:
        raise BadInput(f"The contract is for {RANKS} ranks, not {config.world_size}. Leave nodes out.")
    launcher = Launcher()
    spec = prepare(config)
    if spec.backend.is_method:
        raise BadInput(
            "The contract is for backends that deliver the mean, and a lossy method is not meant to. Run it "
            "instead: its verdict says what holds."
        )
    launcher.build(spec)
    results: dict[tuple[int, str], Any] = {}
    error = None
    with launcher.deploy(spec) as deployment:

        def worker(rank: int, send: WorkerPipe) -> None:
            with process_group(spec, deployment, rank):
                for clause, value in _exercise(spec, rank):
                    send({(rank, clause): value})
                barrier()

        try:
            deployment.run(worker, deployment.scratch, config.timeout, results.update)
        except ProcessFailure as failure:
            error = failure.cause
    return list(_claims(spec, results, error))


def _exercise(spec: RunSpec, process: int) -> Iterator[tuple[str, Any]]:
    """Train as one worker, and yield each clause with the values that this worker found for it."""
    trained = spec.inject(spec.for_process(process))
    model = _KnownGradients(process)
    first_totals = []
    options = replace(trained.engine_config, find_unused=True)
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    with trained.engine(model, lambda plain: torch.optim.SGD(trainable(plain), RATE), options) as engine:
        gatherer = Gatherer(engine, spec.sharding, shapes)
        weights = dict(gatherer.parameters())
        yield _START, [_value(weights["always"]), _value(weights["frozen"])]
        for step in _clauses(spec):
            model.totals.clear()
            for own in (step.batches[rank] for rank in trained.ranks):
                # Sharded gradients are exchanged in every pass, so a rank fills up with ones that add zero.
                batches = own + step.batches[0][len(own) :] if spec.sharding.scatters else own
                for number, batch in enumerate(batches, 1):
                    with engine.accumulating(last=number == len(batches)):
                        engine.backward(engine.model(*batch) * (number <= len(own)))
            engine.finish_gradients()
            yield step.text, [_value(gradient) for _, gradient in gatherer.gradients()]
            first_totals += model.totals[:1] if any(step.batches[rank] for rank in trained.ranks) else []
            engine.step([{"lr": RATE}], clip=None)
        updated = _value(dict(gatherer.parameters())["always"])
    yield _BUFFERS, first_totals
    yield _UPDATE, updated


def _value(tensor: Tensor | None) -> Any:
    """Return the one value that all of a tensor's elements have, or else the list of their values."""
    return None if tensor is None else tensor.detach().unique().squeeze().tolist()


def _claims(spec: RunSpec, results: dict[tuple[int, str], Any], error: str | None) -> Iterator[Claim]:
    """Judge the clauses in their order, up to the first that an `error` kept a rank from reaching."""
    # Rank 0's running total, which an exact run moves in a step's first micro-batch only.
    totals = [0, 3, 6, 30] if spec.config.reduction == "exact" else [0, 3, 12, 36]
    ranks = range(len(spec.worker_hosts))
    expected: dict[str, list[Any]] = {_START: [[1, 7]] * RANKS}
    expected |= {step.text: [step.means] * RANKS for step in _clauses(spec)}
    expected[_BUFFERS] = [[t for t, c in zip(totals, _CLAUSES, strict=True) if c.batches[r]] for r in ranks]
    expected[_UPDATE] = [1 - RATE * (6 + 6 + 9 + 2)] * RANKS
    for clause, values in expected.items():
        if any((rank, clause) not in results for rank in ranks):
            yield Claim(f"{clause}: {error} The rest was not tried.", False)
            return
        wrong = [
            f": rank {r} has {results[r, clause]}, not {values[r]}"
            for r in ranks
            if results[r, clause] != values[r]
        ]
        yield Claim(clause + "".join(wrong[:1]), not wrong)
    if error:
        yield Claim(f"it ends cleanly: {error}", False)

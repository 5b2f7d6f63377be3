"""Watches a run from inside each rank, and reaches its verdict.

Every rank judges the same gathered evidence, so all agree on what to do next without being told.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from bench.records import Basis, Cause, Finding, Verdict
from bench.system.collectives import all_gather_json
from bench.training.callback import Callback
from bench.training.rank_state import RankState
from bench.verify.close_check import check_exchange
from bench.verify.evidence import Evidence, Stage
from bench.verify.exchange import Tally, relative_error
from bench.verify.judge import Judge
from bench.verify.recorder import Recorder, Residuals
from bench.verify.reference import FIRST_STEPS, Reference
from bench.verify.replay import Replay
from bench.verify.update import Outcome, check_untouched, check_update, foresee_update, outcomes
from bench.workloads.plan import MicroBatch, Step

# Evidence waits until there is this much, from all ranks together, or until a step is replayed.
_EVIDENCE_AT_ONCE = 128
# A generous allowance for the headers that a ring sends with one tensor, for each pair of ranks.
_HEADER_BYTES = 600


@dataclass(frozen=True)
class Conclusion:
    verdict: Verdict
    finding: Finding | None
    basis: Basis
    notes: list[str]


class Checker(Callback):
    """Make it before a backend is attached to the model, and call `watch` afterwards."""

    def __init__(
        self,
        model: nn.Module,
        state: RankState,
        reference: Reference,
        ranks: range,
        on_finding: Callable[[Finding], None],
    ) -> None:
        self._reference = reference
        self._on_finding = on_finding
        self._replay = Replay(model, state, reference, ranks)
        self._recorder = Recorder(model, reference)
        sizes = {name: parameter.numel() for name, parameter in self._recorder.named.items()}
        self._judge = Judge(reference, list(dict(model.named_parameters())), sizes)
        self._waiting: list[Evidence] = []
        self._before: Evidence | None = None  # of the last step
        self._replaying: Step | None = None
        self._foreseen: list[Outcome] = []
        self._tally = Tally()
        self._steps_replayed = self._steps_watched = 0
        self._bytes_sent = self._steps_counted = 0
        self._finding: Finding | None = None
        self._expected: dict[str, Finding] = {}
        self._waived: set[Stage] = set()
        self._doubts: list[str] = []
        self._active = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._recorder.close()

    def watch(self, optimizer: Optimizer, residuals: Residuals) -> None:
        self._optimizer = optimizer
        self._recorder.residuals = residuals

    def before_step(self, step: Step) -> bool:
        if not self._active:
            return False
        self._replaying = step if self._reference.replays(step.index) else None
        if self._replaying:
            self._replay.foresee(step)
            # The forward pass may write to a weight, as max_norm does.
            before = outcomes(self._recorder.named.values(), self._optimizer)
            pairs = zip(self._replay.weights_at_end, before, strict=True)
            self._foreseen = [[weight, *state] for weight, (_, *state) in pairs]
        self._waiting.append(self._recorder.begin(step, keep_gradient=bool(self._replaying)))
        return bool(self._replaying)

    def before_forward(self, batch: MicroBatch) -> None:
        if self._active:
            self._recorder.before_forward(batch)

    def after_exchange(self, rates: list[float]) -> None:
        if not self._active:
            return
        evidence = self._waiting[-1]
        local = self._recorder.after_exchange()
        if step := self._replaying:
            self._recorder.complete()
            delivered_before = self._before.delivered if self._before else ()
            named, rank = self._recorder.named, dist.get_rank()
            _keep(
                evidence,
                Stage.UPDATE,
                check_untouched(named, self._optimizer, self._foreseen, step.index, rank),
            )
            _keep(evidence, Stage.LOCAL, self._replay.check(step, local))
            if self._replay.doubt:
                evidence.doubts.setdefault(Stage.LOCAL, self._replay.doubt)
                evidence.findings.pop(Stage.UPDATE, None)  # what the pass writes to the weights is unknown
            _keep(evidence, Stage.BUFFERS, self._replay.check_buffers(step))
            tally, found = check_exchange(self._reference, self._recorder, local, evidence, delivered_before)
            _keep(evidence, Stage.EXCHANGE, found)
            self._tally += tally
            del local
            parameters = list(named.values())
            self._foreseen = foresee_update(parameters, self._optimizer, self._reference.recipe, rates)
        self._before = evidence

    def after_update(self) -> None:
        if not self._active:
            return
        evidence = self._waiting[-1]
        evidence.rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        if self._replaying:
            named, rank = self._recorder.named, dist.get_rank()
            _keep(
                evidence,
                Stage.UPDATE,
                check_update(named, self._optimizer, self._foreseen, evidence.step, rank),
            )
        if self._replaying or len(self._waiting) * dist.get_world_size() >= _EVIDENCE_AT_ONCE:
            self._judge_waiting()

    def state(self) -> dict[str, Any]:
        """Collective. What the verdict so far rests on, so that a resumed run's covers all its steps."""
        if self._active:
            self._judge_waiting()
        bit_equal = all(all_gather_json(self._replay.always_bit_equal)) and self._tally.bit_equal
        return {
            "tally": vars(self._tally) | {"bit_equal": bit_equal},
            "steps_replayed": self._steps_replayed,
            "steps_watched": self._steps_watched,
            "finding": self._finding and vars(self._finding),
            "expected": [vars(finding) for finding in self._expected.values()],
            "waived": sorted(self._waived),
            "overflowed_at": self._judge.overflowed_at,
            "doubts": self._doubts,
            "scaling": self._judge.scaling.state(),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._tally = Tally(**state["tally"])
        self._steps_replayed, self._steps_watched = state["steps_replayed"], state["steps_watched"]
        self._expected = {found.cause: found for found in map(Finding.from_json, state["expected"])}
        self._waived = set(map(Stage, state["waived"]))
        self._judge.overflowed_at = state["overflowed_at"]
        self._doubts = state.get("doubts", [])
        self._judge.samples.resume()
        if "scaling" in state:
            self._judge.scaling.restore(state["scaling"])
        if state["finding"]:
            self._finding = Finding.from_json(state["finding"])
            self._on_finding(self._finding)
        self._stop_if_decided()

    def conclude(self, diverged: bool) -> Conclusion:
        """Collective."""
        if self._active:
            self._judge_waiting()
        promise, tally = self._reference.promise, self._tally
        bit_equal = all(all_gather_json(self._replay.always_bit_equal)) and tally.bit_equal
        # A sum of three has an order. That it was the reference's on some steps says nothing of the rest.
        order_is_known = promise.exact or dist.get_world_size() <= 2 or self._reference.every_step
        if self._finding:
            verdict = Verdict.DIFFERENT
        elif diverged or self._waived or self._judge.overflowed_at is not None:
            verdict = Verdict.UNCHECKED
        elif promise.is_lossy:
            verdict = Verdict.APPROXIMATE
        elif bit_equal and order_is_known:
            verdict = Verdict.IDENTICAL
        else:
            verdict = Verdict.EQUIVALENT
        basis = Basis(
            steps_replayed=self._steps_replayed,
            steps_watched=self._steps_watched,
            worst_share_of_bound=tally.worst_share,
            gradient_error=relative_error(tally.squared_error, tally.squared_mean),
            bytes_sent=self._bytes_sent / self._steps_counted if self._steps_counted else None,
            wrong_elements=tally.wrong,
            bytes_needed=promise.traffic * sum(p.nbytes for p in self._recorder.named.values()),
        )
        return Conclusion(verdict, self._finding, basis, self._notes(basis))

    def _judge_waiting(self) -> None:
        self._recorder.complete()
        gathered = all_gather_json([evidence.to_json() for evidence in self._waiting])
        self._waiting = []
        for fields in zip(*gathered, strict=True):
            ranks = [Evidence.from_json(own) for own in fields]
            self._count(ranks)
            self._waive_what_is_in_doubt(ranks)
            for stage, finding in self._judge.findings(ranks):
                if finding.cause in self._reference.expected_causes:
                    self._expect(stage, finding)
                elif stage not in self._waived:
                    self._finding = finding
                    self._on_finding(finding)
                    break
            self._stop_if_decided()
            if not self._active:
                return

    def _waive_what_is_in_doubt(self, ranks: Sequence[Evidence]) -> None:
        for evidence in ranks:
            if stages := set(map(Stage, evidence.doubts)) - self._waived:
                self._waived |= stages
                self._doubts.append(f"At step {evidence.step} {evidence.doubts[min(stages)]}")

    def _stop_if_decided(self) -> None:
        if self._finding or self._judge.overflowed_at is not None:
            # The run goes on, but all that follows would be a consequence.
            self._active = False
            self._recorder.close()

    def _expect(self, stage: Stage, finding: Finding) -> None:
        self._expected.setdefault(finding.cause, finding)
        # Other samples, masks or buffers can be replayed as they are. An intended difference in any other
        # stage hides every further one in it, and some also drive the replicas apart.
        if stage not in (Stage.DATA, Stage.BUFFERS):
            self._waived.add(stage)
        if finding.cause in (Cause.NOT_REDUCED, Cause.CORRUPT_GRADIENT):
            self._waived |= {Stage.WEIGHTS, Stage.UPDATE}

    def _count(self, ranks: Sequence[Evidence]) -> None:
        self._steps_watched += 1
        self._steps_replayed += self._reference.replays(ranks[0].step)
        sent = [evidence.bytes_sent for evidence in ranks]
        # The first steps also set up keys and buckets, and PowerSGD does not compress them.
        if ranks[0].step >= self._reference.plan.first_step + FIRST_STEPS - 1 and None not in sent:
            self._bytes_sent += sum(count or 0 for count in sent)
            self._steps_counted += 1

    def _notes(self, basis: Basis) -> list[str]:
        notes = [f"Expected, {cause}: {finding.message}" for cause, finding in self._expected.items()]
        notes += self._doubts
        if not self._finding and (waived := [stage for stage in Stage if stage in self._waived]):
            notes.append(
                f"That left the {' and the '.join(waived)} unchecked. The other stages showed nothing."
            )
        if (step := self._judge.overflowed_at) is not None:
            notes.append(f"The gradients overflowed at step {step}, and nothing after it could be checked.")
        promise = self._reference.promise
        needed = basis.bytes_needed * (8 / promise.dtype.itemsize if promise.exact else 1)
        headers = _HEADER_BYTES * len(self._recorder.named) * promise.ranks * (promise.ranks - 1)
        if basis.bytes_sent and needed and basis.bytes_sent - headers > 1.5 * needed:
            notes.append(
                f"The ranks sent {basis.bytes_sent / needed:.1f} times the bytes that one exchange needs. "
                "The gradients are probably averaged twice, which is harmless but slow."
            )
        return notes


def _keep(evidence: Evidence, stage: Stage, finding: Finding | None) -> None:
    if finding:
        evidence.findings.setdefault(stage, finding)

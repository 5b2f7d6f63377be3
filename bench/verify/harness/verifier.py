"""Verifies a run from inside each rank.

Every rank judges the same gathered evidence, so all agree on what to do next without being told.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import msgspec
import torch.distributed as dist
from torch import Tensor, nn

from bench.harness.callback import Callback
from bench.harness.spec import TrainSpec
from bench.harness.trainer import Trainer
from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine, Settings
from bench.records import Basis, Cause, Verdict
from bench.system.collectives import all_gather_object
from bench.system.tensors.buffers import buffer_bytes, named_buffers
from bench.system.tensors.fingerprints import differing, fingerprint
from bench.verify.bounds import Reduction
from bench.verify.digests import start_named_hashes
from bench.verify.elementwise import ErrorStats
from bench.verify.evidence import Evidence, Hashes, Rule
from bench.verify.harness.every_update import EveryUpdate
from bench.verify.harness.exchange import ExchangeCheck
from bench.verify.harness.probe import RunProbe
from bench.verify.harness.traffic import TrafficMeter
from bench.verify.ledger import Ledger
from bench.verify.observations import Doubt, Stage, Violation
from bench.verify.replay.gradient import GradientReplay
from bench.verify.replay.local_sum import LocalGradient
from bench.verify.replay.schedule import FIRST_STEPS, is_replayed
from bench.verify.replay.update import UpdateReplay
from bench.verify.rules.checksums import Checksums
from bench.verify.rules.gradients import none_when_unused, skipped_when_overflowed
from bench.verify.rules.rates import ScheduledRates
from bench.verify.rules.replicas import (
    equal_buffers,
    equal_weights,
    shared_updates,
    untouched_weights,
    updated_in_time,
)
from bench.verify.rules.samples import PlannedSamples
from bench.verify.rules.traffic import NeededBytes

# Evidence waits until there is this much, from all ranks together, or until a step is replayed.
_EVIDENCE_AT_ONCE = 128
_IF_UNSEEN = "The model may have read a weight unseen, before its update. Try backend.cross_barrier=false."


class _Late(NamedTuple):
    """A step that crossed the barrier. Its exchange and update are checked as the next step makes them."""

    evidence: Evidence
    local: LocalGradient
    delivered: dict[str, Tensor]


class RunVerifier(Callback):
    checkpoint_key = "verifier"

    def __init__(
        self, trainer: Trainer, spec: TrainSpec, reduction: Reduction, own_connections: Collection[str]
    ) -> None:
        """`spec` is what the run should do. The trainer's own may have a fault in it."""
        self._trainer, self._spec, self._reduction = trainer, spec, reduction
        self._replay = GradientReplay(trainer.model, trainer.rank_state, spec)
        self._update = UpdateReplay(spec, self._replay.model)
        is_users_backend = bool(spec.config.backend.factory or spec.config.backend.hook)
        # A user's model may write to its weights, as max_norm does. Under a backend of the user's too, only
        # a replay can tell which of the two it was.
        self._model_may_write = spec.workload.architecture.from_factory
        self._replays_writes = self._model_may_write and is_users_backend
        self._weights_at_start: dict[str, Tensor] = {}
        self._probe = RunProbe(trainer.model, spec, reduction, is_users_backend or not self._model_may_write)
        self._every_update: EveryUpdate | None = None
        self._ledger = Ledger(spec.config.expected_causes)
        sizes, recipe = self._probe.sizes, spec.recipe
        self._exchange = ExchangeCheck(reduction, sizes, recipe.clip)
        self._samples = PlannedSamples(spec.plan, len(spec.workload.data.train))
        self._rates = ScheduledRates(recipe, spec.plan, self._replay.model, spec.sharding.gradient_ranks)
        gathered, buffers = _gathered(trainer.model, spec), buffer_bytes(trainer.model)
        self._needed = NeededBytes(reduction, list(sizes.values()), gathered, buffers)
        self._traffic = TrafficMeter(spec, own_connections, is_users_backend)
        checksums = Checksums(reduction, sizes, recipe.clip)
        # In the order in which a step can go wrong.
        self._rules: list[Rule] = [
            lambda ranks: (doubt for evidence in ranks for doubt in evidence.doubts),
            partial(equal_weights, holders=spec.sharding.parameter_ranks),
            equal_buffers,
            self._samples,
            updated_in_time,
            partial(_replayed, Stage.LOCAL),
            partial(_replayed, Stage.BUFFERS),
            checksums.overflow,
            partial(_replayed, Stage.EXCHANGE),
            checksums,
            *([skipped_when_overflowed] if reduction.may_overflow else []),
            self._rates,
            partial(none_when_unused, tensors=list(sizes), moves_on_zero=recipe.moves_on_zero_gradient),
            partial(untouched_weights, are_whole=not spec.sharding.stage),
            partial(_replayed, Stage.UPDATE),
            shared_updates,
        ]
        self._steps_replayed = self._steps_watched = 0
        self._unjudged: list[Evidence] = []
        self._previous = self._evidence = Evidence(-1)
        self._late: _Late | None = None
        self._replaying: Step | None = None

    def setup(self, engine: Engine) -> None:
        self._engine = engine
        self._probe.setup(engine)
        self._update.setup(engine)
        if self._spec.config.backend.factory:
            tests_may_write = self._model_may_write and bool(self._spec.config.test_every)
            self._every_update = EveryUpdate(self._update, engine, tests_may_write)

    def before_step(self, step: Step) -> bool:
        self._step = step
        self._traffic.before_step(step)
        if self._ledger.is_closed:
            return False
        self._replaying = step if self._replays(step.index) else None
        if self._replaying:
            self._replay.begin(step, self._trainer.loss_scale.scale)
            if not self._trainer.barrier.was_crossed:
                self._replay.run(step, self._trainer.gatherer.parameters())
                self._update.before_step(self._replay.weights_at_end)
        elif self._replays_writes:
            self._replay.begin(step, self._trainer.loss_scale.scale)
            self._weights_at_start = {n: w.detach().clone() for n, w in self._trainer.gatherer.parameters()}
        self._evidence = self._probe.begin(step, bool(self._replaying), self._trainer.memory.is_due)
        return bool(self._replaying)

    def before_forward(self, batch: MicroBatch) -> None:
        if not self._ledger.is_closed:
            self._probe.before_forward(batch)

    def before_late_update(self, gradients: Mapping[str, Tensor | None]) -> None:
        if not self._late:
            return
        self._probe.before_late_update(gradients)
        evidence, _, delivered = self._late
        if evidence.is_replayed:
            delivered |= {name: g.clone() for name, g in gradients.items() if g is not None}
            evidence.violations += self._update.check_untouched(evidence.step, gradients)
            self._update.run(gradients)

    def after_late_update(self, names: Collection[str]) -> None:
        if self._late:
            self._probe.after_late_update(names)

    def after_late_updates(self) -> None:
        if not self._late:
            return
        (evidence, local, delivered), self._late = self._late, None
        self._probe.after_late_updates()
        if evidence.is_replayed:
            self._check_exchange(evidence, local, delivered)
        self._close(evidence)
        if self._replaying:
            self._update.before_step({})

    def after_exchange(self, settings: Sequence[Settings]) -> None:
        if self._ledger.is_closed:
            return
        is_late = self._trainer.barrier.is_crossed
        evidence, local = self._evidence, self._probe.after_exchange(is_late)
        if self._replaying:
            self._check_passes(self._replaying, local)
        if self._replays_writes:
            self._explain_writes(evidence)
        if self._replaying or self._every_update:
            self._update.begin(settings, self._trainer.loss_scale)
        if is_late:
            self._late = _Late(evidence, local, {})
        elif self._replaying:
            self._check_exchange(evidence, local, self._engine.local_gradients())
            del local
            self._update.run()
        if self._every_update:
            self._every_update.before_update()

    def after_update(self) -> None:
        self._traffic.after_update()
        if self._ledger.is_closed:
            return
        evidence = self._evidence
        evidence.rates = self._engine.learning_rates()
        evidence.is_skipped = self._trainer.loss_scale.has_skipped
        if self._every_update:
            self._every_update.after_update(evidence)
        if not self._late:
            self._close(evidence)

    def on_train_end(self, diverged: bool) -> None:
        self._sent = self._traffic.close() if self._reduction.over_tcp else None
        self._judge()
        self._before_close = self._result()  # which the backend must leave alone

    def after_close(self) -> None:
        for rank, names in enumerate(all_gather_object(differing(self._before_close, self._result()))):
            self._ledger.add(*(_changed_by_closing(self._step.index, rank, name) for name in names))
        if not (self._trainer.loss_scale.updates or self._spec.plan.first_step):
            self._ledger.add(
                Doubt("The gradient scaler skipped every update, so none was checked. Use more steps.")
            )
        stats = self._stats()
        verdict = self._ledger.verdict(
            checked=not self._trainer.diverged,
            lossy=self._reduction.is_lossy,
            bit_identical=stats.bit_equal,
        )
        sent, first_passes = self._sent, len(self._spec.passes(self._spec.plan.step(0)))
        basis = Basis(
            steps_replayed=self._steps_replayed,
            steps_watched=self._steps_watched,
            worst_share_of_bound=stats.worst_share,
            gradient_error=stats.relative_error,
            bytes_sent=sent.bytes if sent else None,
            bytes_needed=self._needed.for_step(sent.passes if sent else first_passes),
            wrong_elements=stats.wrong,
            excused=sorted(self._ledger.excused),
        )
        self._trainer.record(verdict=verdict, finding=self._ledger.finding, basis=basis)
        self._trainer.notes += [*self._ledger.notes(), *(self._needed.notes(sent) if sent else ())]
        self._probe.close()

    def state_dict(self) -> dict[str, Any]:
        """What the verdict so far rests on, so that a resumed run's covers all its steps."""
        self._judge()
        return {
            "ledger": msgspec.to_builtins(replace(self._ledger, expected_causes=())),
            "errors": vars(self._stats()),
            "steps_replayed": self._steps_replayed,
            "steps_watched": self._steps_watched,
            "ranks": self._reduction.ranks,
            "scaling": self._rates.scaling.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ledger = msgspec.convert(state["ledger"], Ledger)
        self._ledger = replace(ledger, expected_causes=self._ledger.expected_causes)
        self._exchange.stats = ErrorStats(**state["errors"])
        # No one reference has both numbers of ranks.
        self._exchange.stats.bit_equal &= self._reduction.exact or state.get("ranks") in (
            None,
            self._reduction.ranks,
        )
        self._steps_replayed, self._steps_watched = state["steps_replayed"], state["steps_watched"]
        self._samples.resume()
        if "scaling" in state:
            self._rates.scaling.load_state_dict(state["scaling"])
        self._stop_if_closed()

    def _check_passes(self, step: Step, local: LocalGradient) -> None:
        if (
            was_crossed := self._trainer.barrier.was_crossed
        ):  # only now are the weights those that the passes had to use
            self._replay.run(step, self._trainer.gatherer.parameters())
        touched = list(self._update.check_untouched(step.index))
        found = [self._replay.check(step, local.total), self._replay.check_buffers(step)]
        if was_crossed and found[0] and found[0].cause == Cause.LOCAL_GRADIENT:
            found[0] = replace(found[0], remedy=_IF_UNSEEN)
        if self._replay.doubt:  # and so what the pass writes to the weights is unknown
            doubt = Doubt(f"At step {step.index} {self._replay.doubt}", waives=(Stage.LOCAL,))
            self._evidence.doubts.append(doubt)
        else:
            found += touched
        self._evidence.violations += filter(None, found)

    def _explain_writes(self, evidence: Evidence) -> None:
        """Find the weights that the model's own passes leave as they are now. This waits for a GPU."""
        self._probe.complete()
        at_start, self._weights_at_start = self._weights_at_start, {}
        if not evidence.changed_weights:
            return
        if not self._replaying:
            self._replay.run(self._step, at_start.items())
        weights, replayed = self._engine.local_parameters(), self._replay.weights_at_end
        if self._replay.doubt:
            evidence.doubts.append(
                Doubt(f"At step {evidence.step} {self._replay.doubt}", waives=(Stage.LOCAL,))
            )
        evidence.written_by_model = [
            name
            for name in evidence.changed_weights
            if self._replay.doubt or fingerprint(weights[name]) == replayed[name]
        ]

    def _result(self) -> Hashes:
        """Hash what the run would hand over now: the weights, and rank 0's buffers."""
        buffers = {} if dist.get_rank() else named_buffers(self._trainer.model)
        return start_named_hashes({**self._engine.local_parameters(), **buffers})()

    def _check_exchange(
        self, evidence: Evidence, local: LocalGradient, delivered: Mapping[str, Tensor | None]
    ) -> None:
        """Collective."""
        self._probe.complete()
        old_residuals, before = self._probe.old_residuals, self._previous.gradients
        if found := self._exchange.check(self._engine, local, delivered, old_residuals, evidence, before):
            evidence.violations.append(found)

    def _close(self, evidence: Evidence) -> None:
        """Collective, once all of that step's update has been made."""
        if evidence.is_replayed:
            evidence.violations += self._update.check(evidence.step)
            if self._spec.sharding.stage in (1, 2):
                evidence.updated_weights = start_named_hashes(self._engine.local_parameters())()
        self._previous = evidence
        self._unjudged.append(evidence)
        if evidence.is_replayed or len(self._unjudged) * dist.get_world_size() >= _EVIDENCE_AT_ONCE:
            self._judge()

    def _replays(self, step: int) -> bool:
        """A gradient scaler may skip the first steps' updates, so others are replayed in their place."""
        config, is_early = self._spec.config, self._trainer.loss_scale.updates < FIRST_STEPS
        is_early |= self._trainer.barrier.is_crossed and self._trainer.barrier.steps == 1
        return is_early or config.check == "every_step" or is_replayed(self._spec.plan, config.seed, step)

    def _stats(self) -> ErrorStats:
        """Collective."""
        replays_were_equal = all(
            all_gather_object(self._replay.always_bit_equal and self._update.always_bit_equal)
        )
        return self._exchange.stats + ErrorStats(bit_equal=replays_were_equal and self._is_order_known())

    def _is_order_known(self) -> bool:
        """A sum of three has an order. That it was the reference's on some steps says nothing of the rest."""
        spec, recipe, plan = self._spec, self._spec.recipe, self._spec.plan
        if spec.workload.compiles:
            return False  # its kernels depend on the shapes that a process has seen
        if spec.sharding.scatters and (recipe.clip or recipe.needs_norms or recipe.adapts_batch):
            return False  # a norm is then summed shard by shard
        accumulates = plan.samples_per_step > plan.batch_size * plan.world_size
        has_two_terms = dist.get_world_size() <= 2 and not (spec.sharding.each_pass and accumulates)
        return self._reduction.exact or has_two_terms or spec.config.check == "every_step"

    def _judge(self) -> None:
        """Collective."""
        if self._ledger.is_closed:
            return
        self._probe.complete()
        if self._every_update:
            self._every_update.complete()
        by_process, self._unjudged = all_gather_object(self._unjudged, list[Evidence]), []
        for ranks in zip(*by_process, strict=True):
            self._steps_watched += 1
            self._steps_replayed += ranks[0].is_replayed
            self._ledger.apply(self._rules, ranks)
            if self._ledger.is_closed:
                break
        self._stop_if_closed()

    def _stop_if_closed(self) -> None:
        """The run goes on without checks."""
        if self._ledger.finding:
            self._trainer.record(verdict=Verdict.DIFFERENT, finding=self._ledger.finding)
        if self._ledger.is_closed:
            self._probe.close()


def _replayed(stage: Stage, ranks: Sequence[Evidence]) -> Iterator[Violation]:
    return (violation for evidence in ranks for violation in evidence.violations if violation.stage == stage)


def _changed_by_closing(step: int, rank: int, name: str) -> Violation:
    seen = f"rank {rank}'s {name} changed after the last update, as the backend was closed."
    return Violation(Stage.UPDATE, Cause.OPTIMIZER_UPDATE, step, rank, name, seen, "Look at its close().")


def _gathered(model: nn.Module, spec: TrainSpec) -> int:
    """The bytes of weights that a pass gathers: all of them forward, and the blocks' again backward."""
    blocks = map(model.get_submodule, spec.workload.blocks(model))
    return sum(parameter.nbytes for module in (model, *blocks) for parameter in module.parameters())

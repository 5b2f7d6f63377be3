"""Verifies a run from inside each rank, as one of the trainer's callbacks.

Checks that need whole tensors are made on the spot, on replayed steps, and leave their violations in the
evidence. The rest waits, until the evidence of many steps is gathered and the rules are applied to it. Every
rank judges the same gathered evidence, so all agree on what to do next without being told.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import msgspec
import numpy as np
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from bench.harness.callback import Callback
from bench.harness.spec import TrainSpec
from bench.harness.trainer import Trainer
from bench.harness.workloads.plan import MicroBatch, Plan, Step
from bench.parallel.engine import Engine, Settings
from bench.records import Basis, Cause, Verdict, is_own_backend
from bench.system.collectives import all_gather_object
from bench.system.tensors import differing
from bench.system.tensors.buffers import named_buffers
from bench.verify.bounds import Reduction, unit_roundoff
from bench.verify.elementwise import ErrorStats, Gradients
from bench.verify.evidence import Hashes, RunEvidence
from bench.verify.ledger import Doubt, Ledger, Note, Observation, Stage, wrong_update
from bench.verify.replay.digests import start_hashes
from bench.verify.replay.exchange import ExchangeCheck, LocalSum
from bench.verify.replay.gradient import GradientReplay
from bench.verify.replay.moves import MoveProbe
from bench.verify.replay.probe import RunProbe
from bench.verify.replay.traffic import TrafficMeter
from bench.verify.replay.update import EveryUpdate, UpdateReplay
from bench.verify.rules import replicas
from bench.verify.rules import run as rules
from bench.verify.rules.checksums import Checksums
from bench.verify.rules.lossy.delivery import Delivery, DeliveryState
from bench.verify.rules.lossy.drift import Drift, DriftState, note_on_end
from bench.verify.rules.lossy.sketches import StepSketches

# Evidence waits until there is this much, from all ranks together, or until a step is replayed.
_EVIDENCE_AT_ONCE = 128
_FIRST_STEPS = 3
_ONE_STEP_IN = 200
# Very short epochs are nearly all boundary, so after the first ones only some are replayed.
_FIRST_BOUNDARIES = 2
_LEAST_STEPS_BETWEEN_BOUNDARIES = 30
_OTHER_NORM = (
    "The norm for clipping was added up from each rank's slices, so that steps could overlap. The weights "
    "may differ from the reference's by the rounding of the norm. backend.cross_barrier=false avoids that."
)


def is_replayed(plan: Plan, seed: int, step: int) -> bool:
    """Return whether `check=auto` replays a step: the first, the last, those between epochs, and a sample."""
    place = plan.place(step)
    if step < plan.first_step + _FIRST_STEPS or place.ends_run:
        return True
    stride = math.ceil(_LEAST_STEPS_BETWEEN_BOUNDARIES / plan.steps_per_epoch)
    for boundary, is_beside in ((place.epoch, place.start == 0), (place.epoch + 1, place.ends_epoch)):
        if is_beside and (boundary <= _FIRST_BOUNDARIES or boundary % stride == 0):
            return True
    return xxhash.xxh3_64_intdigest(b"check %d,%d" % (seed, step)) % _ONE_STEP_IN == 0


class _LateStep(NamedTuple):
    """A step that crossed the barrier. Its exchange and update are checked as the next step makes them."""

    evidence: RunEvidence
    local: LocalSum | None  # if it is replayed
    delivered: dict[str, Tensor]


class RunVerifier(Callback):
    """Gives a run its verdict. All ranks must call its methods together, since they exchange evidence."""

    checkpoint_key = "verifier"

    def __init__(
        self, trainer: Trainer, spec: TrainSpec, reduction: Reduction, own_connections: Collection[str]
    ) -> None:
        """`spec` is what the run should do. The trainer's own may have a fault in it."""
        self._trainer = trainer
        self._spec = spec
        self._reduction = reduction
        self._ledger = Ledger(spec.config.expected_causes)
        self._replay = GradientReplay(trainer.model, trainer.rank_state, spec, reduction)
        is_users_backend = is_own_backend(vars(spec.config.backend))
        # A user's model may write to its weights, as max_norm does. Under a backend of the user's too, only
        # a replay can tell which of the two it was.
        self._model_may_write = spec.workload.architecture.from_factory
        self._replays_writes = self._model_may_write and is_users_backend and not reduction.is_undefined
        self._weights_at_start: dict[str, Tensor] = {}
        follows_writes = (is_users_backend or not self._model_may_write) and not reduction.is_undefined
        self._probe = RunProbe(trainer.model, spec, reduction, follows_writes)
        self._every_update: EveryUpdate | None = None
        self._moves: MoveProbe | None = None  # where the replicas may drift
        self._awaits_forward = False
        if reduction.is_undefined:  # through the class, since TorchScript hides the method
            nn.Module.register_forward_pre_hook(trainer.model, self._see_forward, prepend=True)

        sizes, recipe = self._probe.sizes, spec.recipe
        self._exchange = ExchangeCheck(reduction, sizes, recipe.clip, spec.workload.architecture.sparse)
        is_uneven = is_users_backend or reduction.may_drift
        self._traffic = TrafficMeter(spec, trainer.model, own_connections, is_uneven)
        trainer.count_bytes = lambda: self._traffic.so_far(reduction)
        self._samples = rules.PlannedSamples(spec.plan, len(spec.workload.data.train))
        self._rates = rules.ScheduledRates(recipe, spec.plan, self._replay.model)
        self._checksums = Checksums(reduction, sizes, recipe.clip)
        self._drift = Drift(list(sizes), spec.plan.total_steps, not reduction.is_undefined)
        self._delivery = Delivery(list(sizes), spec.plan.total_steps)
        self._steps_replayed = self._steps_watched = 0
        self._unjudged: list[RunEvidence] = []
        self._previous = self._evidence = RunEvidence(-1)
        self._late: _LateStep | None = None
        self._is_replaying = False

    def setup(self, engine: Engine) -> None:
        self._engine = engine
        self._probe.setup(engine)
        self._traffic.setup(engine)
        self._update = UpdateReplay(self._spec, self._replay.model, engine, self._trainer.loss_scale)
        reduction = self._reduction
        if (self._spec.config.backend.factory or reduction.outer) and not reduction.is_undefined:
            tests_may_write = self._model_may_write and bool(self._spec.config.test_every)
            self._every_update = EveryUpdate(self._update, engine, tests_may_write)
        if reduction.may_drift:
            self._moves = MoveProbe(engine, self._update, reduction.outer)

    def before_step(self, step: Step) -> bool:
        if self._moves and step.index == self._spec.plan.first_step > 0:
            self._moves.resume()
        self._last_step = step.index
        self._traffic.before_step(step)
        if self._ledger.is_closed:
            return False
        self._is_replaying = self._replays(step.index)
        if self._is_replaying or self._replays_writes:
            self._replay.begin(step, self._trainer.loss_scale.scale)
        if self._reduction.is_undefined:  # It may yet change the weights, so the replay follows the passes.
            self._awaits_forward = self._is_replaying
        elif self._is_replaying and not self._engine.barrier.was_crossed:
            self._replay.run(self._trainer.gatherer.parameters())
            self._update.before_step(self._replay.weights_at_end)
        elif self._replays_writes and not self._is_replaying:
            self._keep_weights()
        self._evidence = self._probe.begin(step, self._is_replaying, self._trainer.memory.is_due)
        return self._is_replaying

    def before_forward(self, batch: MicroBatch) -> None:
        if not self._ledger.is_closed:
            self._probe.before_forward(batch)

    def before_late_update(self, gradients: Gradients) -> None:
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
        evidence, local, delivered = self._late
        self._late = None
        self._probe.after_late_updates()
        if local:
            self._check_exchange(evidence, local, delivered)
            self._update.run_clipped(map(delivered.get, self._probe.sizes))
        self._finish(evidence)
        if self._is_replaying:
            self._update.before_step({})

    def after_exchange(self, settings: Sequence[Settings]) -> None:
        if self._ledger.is_closed:
            return
        is_late = self._engine.barrier.is_crossed
        local = self._probe.after_exchange(is_late)
        if local:
            self._check_passes(local)
        if self._replays_writes:
            self._explain_writes()
        if self._is_replaying or self._every_update or self._moves:
            self._update.begin(settings)
        if is_late:
            self._late = _LateStep(self._evidence, local, {})
        elif local:
            self._check_exchange(self._evidence, local, self._engine.local_gradients())
            del local  # to make room for the update's copies
        if self._moves:
            self._moves.before_update(self._evidence.step)
        if self._every_update:
            self._every_update.before_update()
        elif self._moves or (self._is_replaying and not is_late):
            self._update.run()

    def after_update(self) -> None:
        self._traffic.after_update()
        if self._ledger.is_closed:
            return
        self._evidence.rates = self._engine.learning_rates()
        self._evidence.is_skipped = self._trainer.loss_scale.has_skipped
        if self._every_update:
            may_write = bool(self._moves and self._moves.outer_is_due)
            self._every_update.after_update(self._evidence, may_write)
        if self._moves:
            self._moves.after_update(self._evidence)
        if not self._late:
            self._finish(self._evidence)

    def on_train_end(self, diverged: bool) -> None:
        self._bytes_sent, self._bytes_needed, self._notes_on_bytes = self._traffic.close(self._reduction)
        self._judge()
        self._before_close = self._hash_result()  # which the backend must leave alone

    def after_close(self) -> None:
        changed = [] if self._reduction.is_undefined else differing(self._before_close, self._hash_result())
        for rank, names in enumerate(all_gather_object(changed)):
            for name in names:
                seen = f"rank {rank}'s {name} changed after the last update, as the backend was closed."
                self._ledger.add(wrong_update(self._last_step, rank, name, seen, "Look at its close()."))
        if not (self._trainer.loss_scale.updates or self._spec.plan.first_step):
            text = "The gradient scaler skipped every update, so none was checked. Use more steps."
            self._ledger.add(Doubt(text))
        if self._moves and not self._trainer.diverged:
            self._ledger.add(*self._on_drift())
        self._note_other_rounding()
        stats = self._stats()
        verdict = self._ledger.verdict(
            checked=not self._trainer.diverged, lossy=self._reduction.is_lossy, bit_identical=stats.bit_equal
        )
        basis = Basis(
            steps_replayed=self._steps_replayed,
            steps_watched=self._steps_watched,
            worst_share_of_bound=None if self._reduction.may_drift else stats.worst_share,
            gradient_error=stats.relative_error,
            bytes_sent=self._bytes_sent,
            bytes_needed=self._bytes_needed,
            wrong_elements=stats.wrong,
            excused=sorted(self._ledger.excused),
            drift=self._drift.state.furthest if self._moves else None,
        )
        self._trainer.record(verdict=verdict, finding=self._ledger.finding, basis=basis)
        self._trainer.notes += [*self._ledger.notes(), *self._notes_on_bytes]
        self._probe.close()

    def state_dict(self) -> dict[str, Any]:
        """Return what the verdict so far rests on, so that a resumed run's covers all its steps."""
        self._judge()
        self._note_other_rounding()
        return {
            "ledger": msgspec.to_builtins(replace(self._ledger, expected_causes=())),
            "errors": vars(self._stats()),
            "steps_replayed": self._steps_replayed,
            "steps_watched": self._steps_watched,
            "ranks": self._reduction.ranks,
            "order": self._reduction.groups,
            "scaling": self._rates.scaling.state_dict(),
            "bytes_sent": self._traffic.so_far(self._reduction),
            "lossy": self._moves and [vars(self._drift.state), vars(self._delivery.state)],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        ledger = msgspec.convert(state["ledger"], Ledger)
        self._ledger = replace(ledger, expected_causes=self._ledger.expected_causes)
        self._exchange.stats = ErrorStats(**state["errors"])
        # An earlier version added all ranks in one row, and the earliest could not change their number.
        order_before = state.get("order") or [state.get("ranks", self._reduction.ranks)]
        if not self._reduction.exact and tuple(order_before) != self._reduction.groups:
            self._exchange.stats.bit_equal = False  # no one reference adds in both ways
        self._steps_replayed, self._steps_watched = state["steps_replayed"], state["steps_watched"]
        self._samples.resume()
        self._traffic.before_resume = state.get("bytes_sent")
        if self._moves:
            self._drift.state = DriftState(**state["lossy"][0])
            self._delivery.state = DeliveryState(**state["lossy"][1])
        if "scaling" in state:
            self._rates.scaling.load_state_dict(state["scaling"])
        self._stop_if_closed()

    def _replays(self, step: int) -> bool:
        config, barrier = self._spec.config, self._engine.barrier
        # A gradient scaler may skip the first steps' updates, so others are replayed in their place.
        is_early = self._trainer.loss_scale.updates < _FIRST_STEPS
        is_first_to_cross = barrier.is_crossed and barrier.steps == 1
        is_due = config.check == "every_step" or is_replayed(self._spec.plan, config.seed, step)
        return is_early or is_first_to_cross or is_due

    def _keep_weights(self) -> None:
        self._weights_at_start = {n: w.detach().clone() for n, w in self._trainer.gatherer.parameters()}

    def _see_forward(self, *_: object) -> None:
        """Note the weights and buffers with which a replayed step's passes begin."""
        if self._awaits_forward:
            self._awaits_forward = False
            self._keep_weights()
            self._replay.take_buffers()

    def _check_passes(self, local: LocalSum) -> None:
        """Hold the gradient, buffers and weights that this step's passes left against the replay's."""
        evidence = self._evidence
        if self._reduction.is_undefined:  # Its weights and buffers are its own affair.
            at_start, self._weights_at_start, self._awaits_forward = self._weights_at_start, {}, False
            self._replay.run(at_start.items() if at_start else self._trainer.gatherer.parameters())
            evidence.violations += filter(None, [self._replay.check(local.total())])
            evidence.doubts += filter(None, [self._replay.doubt])
            return
        was_crossed = self._engine.barrier.was_crossed
        if was_crossed:  # only now are the weights those that the passes had to use
            self._replay.run(self._trainer.gatherer.parameters())
        touched = self._update.check_untouched(evidence.step)
        found = self._replay.check(local.total())
        if was_crossed and found and found.cause == Cause.LOCAL_GRADIENT:
            guess = "The model may have read a weight unseen, before its update."
            found = replace(found, remedy=f"{guess} Try backend.cross_barrier=false.")
        evidence.violations += filter(None, (found, self._replay.check_buffers()))
        if self._replay.doubt:  # and so what the pass writes to the weights is unknown
            evidence.doubts.append(self._replay.doubt)
        else:
            evidence.violations += touched

    def _explain_writes(self) -> None:
        """Find the weights that the model's own passes leave as they are now. This waits for a GPU."""
        self._probe.complete()
        evidence = self._evidence
        at_start, self._weights_at_start = self._weights_at_start, {}
        if not evidence.changed_weights:
            return
        if not self._is_replaying:
            self._replay.run(at_start.items())
        doubt, replayed = self._replay.doubt, self._replay.weights_at_end
        if doubt:  # then any of them may be the model's doing
            evidence.doubts.append(doubt)
        changed = evidence.changed_weights.items()
        evidence.written_by_model = [name for name, now in changed if doubt or now == replayed[name]]

    def _check_exchange(self, evidence: RunEvidence, local: LocalSum, delivered: Gradients) -> None:
        self._probe.complete()
        before = self._previous.gradients
        evidence.violations += self._exchange.check(self._engine, local, delivered, evidence, before)

    def _finish(self, evidence: RunEvidence) -> None:
        """Queue a step for judging, once all of its update has been made."""
        if evidence.is_replayed and not self._moves:
            evidence.violations += self._update.check(evidence.step)
            if self._spec.sharding.stage in (1, 2):
                evidence.updated_weights = start_hashes(self._engine.local_parameters())()
        self._previous = evidence
        self._unjudged.append(evidence)
        if evidence.is_replayed or len(self._unjudged) * dist.get_world_size() >= _EVIDENCE_AT_ONCE:
            self._judge()

    def _judge(self) -> None:
        """Gather the waiting evidence of all ranks, and apply the rules step by step."""
        if self._ledger.is_closed:
            return
        self._probe.complete()
        if self._every_update:
            self._every_update.complete()
        by_process = all_gather_object(self._unjudged, list[RunEvidence])
        self._unjudged = []
        for ranks in zip(*by_process, strict=True):
            self._steps_watched += 1
            self._steps_replayed += ranks[0].is_replayed
            for observation in self._apply_rules(ranks):
                self._ledger.add(observation)
                if self._ledger.is_closed:
                    self._stop_if_closed()
                    return

    def _apply_rules(self, ranks: Sequence[RunEvidence]) -> Iterator[Observation]:
        """Yield what the rules observe of one step, in the order in which it can go wrong."""
        sharding, recipe = self._spec.sharding, self._spec.recipe
        on_the_spot = [violation for evidence in ranks for violation in evidence.violations]
        yield from (doubt for evidence in ranks for doubt in evidence.doubts)
        # The replicas must begin as rank 0 built them, and each step with rank 0's buffers.
        one_copy = [e.initial_weights or e.weights for e in ranks[: sharding.parameter_ranks]]
        if not (self._moves and ranks[0].step):
            yield from replicas.equal_weights(ranks, *one_copy)
        if self._spec.shares_buffers(ranks[0].step):
            yield from replicas.equal_buffers(ranks, ranks[0].buffers_before)
        yield from self._samples(ranks)
        yield from rules.updated_in_time(ranks)
        yield from (found for found in on_the_spot if found.stage == Stage.LOCAL)
        yield from (found for found in on_the_spot if found.stage == Stage.BUFFERS)
        yield from self._checksums.overflow(ranks)
        yield from (found for found in on_the_spot if found.stage == Stage.EXCHANGE)
        if self._moves:
            sketches = StepSketches(ranks, self._moves.widths, unit_roundoff(self._reduction.dtype))
            if np.isfinite(sketches.weights).all():
                self._drift.add(sketches)
                self._delivery.add(sketches)
            yield from self._checksums.kept_by_each(ranks) if self._reduction.outer else ()
        else:
            yield from self._checksums(ranks)
        if self._reduction.may_overflow:
            yield from rules.skipped_when_overflowed(ranks)
        yield from self._rates(ranks, sharding.gradient_ranks)
        if not self._reduction.is_undefined:
            tensors, moves = list(self._probe.sizes), recipe.moves_on_zero_gradient
            yield from rules.none_when_unused(ranks, tensors, moves, are_shared=not self._moves)
        yield from rules.untouched_weights(ranks, are_whole=not (sharding.stage or self._moves))
        yield from (found for found in on_the_spot if found.stage == Stage.UPDATE)
        yield from rules.shared_updates(ranks)

    def _on_drift(self) -> Iterator[Observation]:
        """Yield what only the end of a run can tell of replicas that may drift."""
        final = all_gather_object(start_hashes(self._engine.local_parameters())())
        outer, steps = self._reduction.outer, self._spec.plan.total_steps
        if not outer:
            groups = self._engine.optimizer.param_groups
            momentum = max(float(group.get("momentum") or group.get("betas", [0])[0]) for group in groups)
            yield from self._delivery.conclude(self._last_step)
            yield from self._drift.conclude(self._last_step, final, self._bytes_sent == 0, momentum)
        elif steps < outer.period:
            yield Doubt(f"The run ended before its first average. Use steps={outer.period} or more.")
        yield from note_on_end(final)

    def _stop_if_closed(self) -> None:
        """Record a finding at once, in case the run fails later, and let it go on without checks."""
        if self._ledger.finding:
            self._trainer.record(verdict=Verdict.DIFFERENT, finding=self._ledger.finding)
        if self._ledger.is_closed:
            self._probe.close()

    def _hash_result(self) -> Hashes:
        """Hash what the run would hand over now: the weights, and rank 0's buffers."""
        buffers = {} if dist.get_rank() else named_buffers(self._trainer.model)
        return start_hashes({**self._engine.local_parameters(), **buffers})()

    def _note_other_rounding(self) -> None:
        """Say why a run is not identical that adds its gradients in the reference's order, or should."""
        if self._update.rounds_norm_otherwise:
            self._ledger.add(Note(_OTHER_NORM))
        step = self._exchange.out_of_order_at
        if step is not None and self._ledger.is_clear:
            text = f"The backend is to add in rank order, but its mean at step {step} was rounded otherwise."
            self._ledger.add(Note(text, "order"))

    def _stats(self) -> ErrorStats:
        """Return the exchange's tally, whose `bit_equal` here covers the passes and the updates too."""
        were_equal = all(all_gather_object(self._replay.always_bit_equal and self._update.always_bit_equal))
        return self._exchange.stats + ErrorStats(bit_equal=were_equal and self._is_order_known())

    def _is_order_known(self) -> bool:
        """Return whether the replayed steps' bits say anything of the others. A sum of three has an order."""
        spec, recipe, plan = self._spec, self._spec.recipe, self._spec.plan
        if spec.workload.compiles:
            return False  # its kernels depend on the shapes that a process has seen
        if spec.sharding.scatters and (recipe.clip or recipe.needs_norms or recipe.adapts_batch):
            return False  # a norm is then summed shard by shard
        if self._update.rounds_norm_otherwise:
            return False
        accumulates = plan.samples_per_step > plan.batch_size * plan.world_size
        has_two_terms = dist.get_world_size() <= 2 and not (spec.sharding.each_pass and accumulates)
        is_declared = self._reduction.exact or self._reduction.keeps_order
        return is_declared or has_two_terms or spec.config.check == "every_step"

"""Applies the rules to a script's ranks and their twin, in the launcher.

The launcher calls `judge` for each step, then `judge_epochs` with the loaders' listings, and `conclude`.
If a further launch must look behind a blind spot, it has a verifier of its own, which `look_behind` takes in.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from statistics import fmean

from bench.errors import plural
from bench.probe.arrangement import Arrangement
from bench.probe.models import SEPARATOR
from bench.probe.stand_ins import STAND_IN
from bench.records import Finding, ScriptCheck, Verdict
from bench.verify.causes import twin as causes
from bench.verify.evidence.twin import FLOAT32_ROUNDOFF, Batch, Epoch, RankUpdate, TwinStep, TwinUpdate
from bench.verify.ledger import STAYED_EQUAL, UNCONFIRMED, Doubt, Ledger, Note, Stage, Streak, Violation
from bench.verify.rules import coverage, loaders, replicas
from bench.verify.rules import twin as rules
from bench.verify.twin import checklist as items
from bench.verify.twin.blind_spots import BlindSpot, BlindSpots

_STEPS_THAT_CONFIRM = 3
# A smaller error may come of rounding even where it has a mistake's form, so it needs the control's bound.
_LEAST_PLAIN_ERROR = 0.01
_WIDEST_BOUND = 0.3
_BY_CHANCE = "It came on too few steps in a row to rule out rounding at a kink or a tie."
_ALL_ROUNDING = "rounding alone changes the gradient by more than a tenth."
_NO_LOADER = "no DataLoader gave it two batches in the main thread"


class NeedsControl(Exception):
    """A difference cannot be told from rounding without a control, so the script must be launched again."""


class TwinVerifier:
    """Judges one launch of a script."""

    def __init__(self, expected_causes: Sequence[str] = ()) -> None:
        self.ledger = Ledger(expected_causes)
        self.checklist = items.Checklist()
        self.blind_spots = BlindSpots()
        self.steps = self.world_size = 0
        self._has_twin = self._is_lossy = False
        self._losses: list[float | None] = []
        self._stand_ins: dict[str, str] = {}
        self._arrangement = Arrangement()
        self._prefixes: set[str] = set()  # of the tensors' names, one for each model
        # What waits for later steps.
        self._duplicates = replicas.duplicates_streak(expected_causes, restarts=True)
        self._streaks: dict[tuple[str, str], Streak] = {}  # by what is compared, and by the optimizer
        self._suspect: Violation | None = None  # it stands once the replicas are apart
        self._between_updates = rules.BetweenUpdates()
        self._other_hyperparameters: list[tuple[float, Note]] = []  # with the size of the difference
        # What is known of the loaders.
        self._order = loaders.RepeatedOrder()
        self._loaded = Counter[int]()  # the ranks' batches in training, by series
        self._passes = 0  # that they made meanwhile
        self._shares_batches = False  # every rank loads the whole batch, and takes its slice
        self._unequal_calls: Sequence[RankUpdate] = ()  # the first step with unequal forward passes

    def judge(
        self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None, control: TwinUpdate | None = None
    ) -> None:
        """Judge one step. Without a twin, the ranks are only held against each other."""
        self._record(ranks, twin)
        self._judge_weights(ranks)
        self._judge_data(ranks, twin)
        self.ledger.add(*replicas.equal_rates([update.evidence for update in ranks]))
        if self.ledger.is_closed:
            return
        apart = rules.equal_gradients(ranks)
        self._suspect = self._suspect or apart
        if not twin:
            return
        step = TwinStep(ranks, twin, control)
        if twin.batch_norm:
            self.ledger.add(rules.batch_norm_note(*twin.batch_norm))
        self._other_hyperparameters += rules.other_hyperparameters(step)
        self.blind_spots.add(step)
        if not apart:
            self.ledger.add(*self._between_updates(step))
        reason = _why_not_comparable(step)
        if reason:
            self.checklist.left_out[reason] += 1
            return
        self.checklist.add_comparison(step)
        if apart:  # that already explains why they differ from the twin
            return
        self._judge_buffers(step)
        if step.weights_apart:  # they are frozen, or the step would have been left out
            twin.doubt(f"{min(step.weights_apart)} differs between the ranks, and the twin has only rank 0's")
        self._judge_gradient(step)
        if rules.can_compare_updates(step):
            self.checklist.checked.add(items.UPDATES)
            self.ledger.add(*self._streak("update", ranks).add(rules.same_update(step), step.number))

    def on_deadlock(self, step: int, rank: int, whereabouts: str) -> None:
        self.ledger.add(loaders.out_of_step(step, rank, whereabouts, self._unequal_calls))

    def judge_epochs(
        self, listings: Sequence[Mapping[int, Epoch] | None], of_twin: Mapping[int, Epoch] | None
    ) -> None:
        """Judge the epoch that each process has listed for each series of loaders. None means it failed."""
        checklist = self.checklist
        ranks = [listing for listing in listings if listing is not None]
        if len(ranks) < len(listings):
            checklist.leave_open(items.EPOCH, "a rank could not list its epoch")
            return
        if not ranks[0]:
            checklist.leave_open(items.EPOCH, _NO_LOADER)
            checklist.why_not[items.ORDER] = _NO_LOADER
            return
        outcomes = [self._judge_series(series, ranks, (of_twin or {}).get(series)) for series in ranks[0]]
        unknown = [found.unknown for found in outcomes if found.unknown]
        if unknown:
            checklist.leave_open(items.EPOCH, unknown[0])
        elif any(found.is_random for found in outcomes):
            checklist.checked.add(items.FREQUENCIES)
            checklist.why_not[items.EPOCH] = "one process itself repeats or picks its samples"
        else:
            checklist.checked.add(items.EPOCH)
        checklist.provisos += [found.uneven for found in outcomes if found.uneven][:1]

    @property
    def awaits_second_epoch(self) -> bool:
        """Whether a loader that should change its order has not been seen to begin again."""
        return bool(self._order.unconfirmed - self._order.undecided.keys()) and not self.ledger.is_closed

    def judge_later_batches(self, batches: list[Batch]) -> None:
        """Judge the batches that rank 0 takes after the steps, when its epoch has been cut short."""
        self.ledger.add(*self._order(batches, self.steps, is_after_cut=True))

    def conclude(self, why_no_second_epoch: str | None = None) -> None:
        """Decide all that was waiting. Give no reason if there is no second epoch, or if it was seen."""
        ledger = self.ledger
        if self._suspect:
            ledger.add(self._suspect.as_doubt(UNCONFIRMED))
        streaks = self._duplicates, *self._streaks.values()
        for streak in sorted(streaks, key=lambda streak: streak.first.step if streak.first else 0):
            ledger.add(*streak.close())
        self._conclude_order(why_no_second_epoch)
        # The ledger keeps the first note on each hyperparameter, which is that of the largest difference.
        ledger.add(*(note for _, note in sorted(self._other_hyperparameters, key=lambda found: -found[0])))
        if self.blind_spots.has_short_types:  # the launch in float32 will compare those steps
            self.checklist.left_out.pop(_ALL_ROUNDING, None)
        ledger.add(*self.checklist.on_steps_left_out(self.steps))

    def blind_spot(self) -> BlindSpot | None:
        """Return what a further launch must look behind before the script may pass."""
        return self.blind_spots.first() if self.ledger.is_clear else None

    def look_behind(self, spot: BlindSpot, further: "TwinVerifier", failure: str | None = None) -> None:
        """Take in what a further launch found. If it failed or could not tell, the script does not pass."""
        if not failure and further.blind_spots.has_short_types:
            failure = "some of its tensors kept their short type"
        if failure:
            text = f"{spot.hides} The script could not be checked {spot.launch}: {failure.rstrip('.')}."
            self.ledger.add(Doubt(text))
            return
        figures = "" if spot.unclipped else ", and the figures are from that launch"
        self.ledger.add(Note(f"{spot.hides} So the script was also checked {spot.launch}{figures}."))
        self.ledger.take_over(further.ledger)
        if spot.unclipped:
            self.blind_spots = BlindSpots()
        else:
            self.blind_spots = further.blind_spots
            self.checklist.take_figures(further.checklist)

    def verdict(self) -> Verdict:
        return self.ledger.verdict(checked=items.GRADIENTS in self.checklist.checked, lossy=self._is_lossy)

    def finding(self) -> Finding | None:
        found = self.ledger.finding
        if not found:
            return None
        tensor = found.tensor and self._short(found.tensor)
        return replace(found, tensor=tensor, message=self._short(found.message))

    def notes(self) -> list[str]:
        return list(map(self._short, self.ledger.notes()))

    def summary(self, command: Sequence[str]) -> ScriptCheck:
        """Return the record's account of what was checked, and with what figures."""
        checklist = self.checklist
        checked, why_not = checklist.checked, checklist.why_not
        if Stage.LOCAL in self.ledger.waived:
            checked, why_not = checked - {items.GRADIENTS}, why_not | {items.GRADIENTS: "see the notes"}
        stopped = "the check stopped at its finding" if self.ledger.finding and self._has_twin else None
        unchecked = [f"{item}: {stopped or why}" for item, why in why_not.items() if item not in checked]
        if checklist.may_cross:
            unchecked.append(items.LATE_UPDATES)
        has_passed = self.verdict() in (Verdict.EQUIVALENT, Verdict.APPROXIMATE)
        return ScriptCheck(
            list(command),
            checklist.steps,
            [replace(found, tensor=self._short(found.tensor or "")) for found in checklist.worst_tensors()],
            self._losses,
            [item for item in items.IN_ORDER if item in checked],
            [*unchecked, f"anything after {plural(self.steps, 'update')}"],
            list(self._stand_ins.values()),
            provisos=checklist.provisos if has_passed else [],
            **asdict(self._arrangement),
        )

    def _short(self, text: str) -> str:
        """Drop the model's name from its tensors' names, if there is only one model."""
        return text.replace(min(self._prefixes), "") if len(self._prefixes) == 1 else text

    def _record(self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> None:
        """Keep what the summary and the later judgements need of a step."""
        self.steps += 1
        self.world_size = len(ranks)
        self._has_twin = twin is not None
        self._arrangement = ranks[0].arrangement
        self.checklist.checked |= {items.REPLICAS, items.DRAWS}
        losses = [update.evidence.loss.value for update in ranks]
        is_known = all(loss is not None and math.isfinite(loss) for loss in losses)
        self._losses.append(fmean(loss or 0 for loss in losses) if is_known else None)
        for topic, text in (ranks[0].notes | (twin.notes if twin else {})).items():
            if topic.startswith(STAND_IN):
                self._stand_ins[topic] = text
            else:
                self.ledger.add(Note(text, topic))
        for strategy in ranks[0].strategies:
            self.ledger.add(Note(str(strategy)))
            self.checklist.may_cross |= strategy.may_cross
        if not self._unequal_calls and len({update.calls for update in ranks}) > 1:
            self._unequal_calls = ranks
        names = (*ranks[0].evidence.weights, *ranks[0].shards, *ranks[0].evidence.gradients)
        self._prefixes |= {name.partition(SEPARATOR)[0] + SEPARATOR for name in names}

    def _streak(self, what: str, ranks: Sequence[RankUpdate], excuse: str = _BY_CHANCE) -> Streak:
        """Return the streak for one kind of difference, under the optimizer that has just stepped."""
        fresh = Streak(_STEPS_THAT_CONFIRM, excuse, self.ledger.expected_causes, restarts=True)
        return self._streaks.setdefault((what, ranks[0].optimizer), fresh)

    def _judge_weights(self, ranks: Sequence[RankUpdate]) -> None:
        """Hold the replicas against each other. If they are apart, an earlier suspect says why."""
        evidence = [update.evidence for update in ranks]
        # Only rank 0 may have called a further model.
        common = set.intersection(*(set(of_rank.weights) for of_rank in evidence))
        evidence = [replace(e, weights={n: h for n, h in e.weights.items() if n in common}) for e in evidence]
        found = replicas.equal_weights(evidence)
        apart = next((observation for observation in found if isinstance(observation, Violation)), None)
        if not self._suspect:
            if apart and not self._has_twin and self.steps == 1:
                self.ledger.add(Doubt(apart.as_doubt("They may be shards.").message, waives=tuple(Stage)))
            else:
                self.ledger.add(*found[:1])
        elif apart or ranks[0].shards:  # shards are not hashed, and so cannot be seen to stay equal
            self.ledger.add(self._suspect)
            self._suspect = None
        elif self._suspect.tensor in common:
            self.ledger.add(self._suspect.as_doubt(STAYED_EQUAL))
            self._suspect = None

    def _judge_data(self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> None:
        first = ranks[0]
        self.ledger.add(*loaders.skipped_batch(ranks))
        if first.evidence.step:  # the first step also takes what a loader fetches ahead
            self._loaded.update(batch.series for u in ranks for batch in u.batches if batch.is_training)
            self._passes += sum(max(update.calls, update.passes) for update in ranks)
        alike = replicas.distinct_inputs([update.evidence for update in ranks])
        # Equal inputs with unequal losses are in doubt only if the loaders gave the same batches too.
        if isinstance(alike, Doubt) and len({update.evidence.loss.value for update in ranks}) > 1:
            batches = {repr([batch.indices for batch in update.batches]) for update in ranks}
            if len(batches) > 1 or not first.batches:
                alike = None
        inputs = frozenset(ranks[alike.rank].evidence.inputs) if isinstance(alike, Violation) else None
        self.ledger.add(*self._duplicates.add(alike, inputs))
        self.ledger.add(*self._order(first.batches, first.evidence.step))
        self.ledger.add(*rules.dropout_notes(ranks, shares_masks=bool(twin and twin.shares_masks)))
        if alike:
            return
        if twin and twin.slices_batches and all(update.batches for update in ranks):
            self._shares_batches |= all(u.batches[0].indices == first.batches[0].indices for u in ranks)
        shared, occasion = loaders.shared_draws(ranks, twin) or (None, None)
        streak = self._streak("draws", ranks, "The script may seed each draw on purpose.")
        self.ledger.add(*streak.add(shared, occasion))

    def _judge_buffers(self, step: TwinStep) -> None:
        if not step.twin.buffers:
            return
        found = rules.same_buffers(step)
        if found and step.twin.passes > step.ranks[0].passes:
            text = f"{found.message} But the twin makes more passes, so it may update it more often."
            self.ledger.add(Note(text, found.cause))
        elif found and step.twin.uncertain:
            self.ledger.add(found.as_doubt(f"But {step.twin.uncertain[0]}."))
        else:
            self.checklist.checked.add(items.BUFFERS)
            self.ledger.add(*self._streak("buffers", step.ranks).add(found, step.number))

    def _judge_gradient(self, step: TwinStep) -> None:
        if step.ranks[0].compression:
            self._is_lossy = True
            self.ledger.add(Note(f"{step.ranks[0].compression} is lossy by design."))
        found = None
        if not step.beyond_bounds:
            self.ledger.add(*causes.hidden_by_clipping(step))
        elif Stage.LOCAL not in self.ledger.waived and not self.ledger.is_closed:
            found = self._diagnose(step)
        # Keep the streak open after a large float32 error, since a periodic loss term may recur. In float32
        # the control is disturbed far more than the twin, so a large error that it lacks is no chance.
        streak = self._streak("gradient", step.ranks)
        was_plain = streak.first is not None and streak.first.figures["error"] > _LEAST_PLAIN_ERROR
        if found or not (was_plain and step.ranks[0].roundoff <= FLOAT32_ROUNDOFF):
            self.ledger.add(*streak.add(found, step.number))

    def _diagnose(self, step: TwinStep) -> Violation | None:
        """Tell the ledger what a wrong gradient shows at once, or return a violation that needs a streak."""
        explanation = causes.explain(step)
        is_plain = step.comparison(step.beyond_bounds[0]).error > _LEAST_PLAIN_ERROR
        hook = step.ranks[0].compression
        if explanation and (is_plain or step.control):
            self.ledger.add(explanation)
        elif hook:
            seen = "The gradient is further from one process's than rounding explains"
            self.ledger.add(Doubt(f"{seen}, and {hook} may hide why."))
        elif step.twin.uncertain and not explanation:
            self.ledger.add(causes.inconclusive(step))
        elif not step.control:
            raise NeedsControl
        else:
            return causes.unexplained(step)
        return None

    def _judge_series(
        self, series: int, listings: Sequence[Mapping[int, Epoch]], twin: Epoch | None
    ) -> coverage.Coverage:
        shares = [listing[series] for listing in listings if series in listing]
        are_alike = len({share.samples[: loaders.LEAST_ORDERED].tobytes() for share in shares}) == 1
        if are_alike and self._shares_batches:
            shares = shares[:1]
        found = coverage.judge(shares, twin, self.steps - 1, len(listings))
        # A loop that picks its batches may share them out itself, or do so a second time.
        if self._loaded[series] > 1.5 * self._passes and (are_alike or not found.is_wrong):
            found = coverage.Coverage(unknown="its loop takes more batches than it trains on")
        self.ledger.add(*found.observations)
        if twin and twin.changes_order:
            self._order.reshuffled.add(series)
        return found

    def _conclude_order(self, why_unseen: str | None) -> None:
        order = self._order
        self.ledger.add(*order.where_one_process_shuffles())
        reasons = [order.undecided.get(series, why_unseen) for series in order.unconfirmed]
        if any(reasons):
            self.checklist.leave_open(items.ORDER, next(filter(None, reasons)))
        elif reasons:
            self.checklist.why_not[items.ORDER] = "the script ends without one"
        elif order.shuffled or order.reshuffled:
            self.checklist.checked.add(items.ORDER)


def _why_not_comparable(step: TwinStep) -> str | None:
    if step.ranks[0].was_skipped or step.twin.was_skipped:
        return "the gradient scaler skipped them."
    if step.weights_apart.difference(step.ranks[0].evidence.may_differ):  # an expected cause may do that
        return "the ranks' weights were apart, and the twin has only rank 0's."
    if not math.isfinite(step.error + step.norm + step.bound):
        return "the gradient was not finite."
    if not (step.norm or step.error):
        return "the gradient is zero, so the model is not learning. Look at the loss."
    if step.bound > _WIDEST_BOUND * step.norm > 0:
        return _ALL_ROUNDING
    return None

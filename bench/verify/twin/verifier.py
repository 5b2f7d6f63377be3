"""Applies the rules to a script's ranks and their twin, in the launcher."""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from bench.errors import plural
from bench.records import Comparison, Finding, ScriptCheck, Verdict
from bench.verify.ledger import Ledger
from bench.verify.observations import Doubt, Note, Stage, Violation
from bench.verify.rules.rates import equal_rates
from bench.verify.rules.replicas import equal_weights
from bench.verify.rules.samples import distinct_inputs
from bench.verify.rules.streak import Streak
from bench.verify.twin.blind_spots import BlindSpot, BlindSpots
from bench.verify.twin.messages import LEAST_ORDERED, STAND_IN, Batch, Epoch, RankUpdate, TwinUpdate
from bench.verify.twin.models import SEPARATOR
from bench.verify.twin.rules import causes, coverage, data, notes, state
from bench.verify.twin.rules.gradients import FLOAT32_ROUNDOFF, Step

_STEPS_THAT_CONFIRM = 3
# A smaller error may come of rounding even where it has a mistake's form, so it needs the control's bound.
_LEAST_PLAIN_ERROR = 0.01
_WIDEST_BOUND = 0.3
_TENSORS_KEPT = 10
_BY_CHANCE = "It came on too few steps in a row to rule out rounding at a kink or a tie."
_STAYED_EQUAL = "Yet the weights stayed equal, as when the optimizer exchanges, or the weights are averaged."
_ALL_ROUNDING = "rounding alone changes the gradient by more than a tenth."

GRADIENTS = "each update's gradient, against one process's from the same weights and samples"
UPDATES = "the optimizer's update, against one process's"
BUFFERS = "buffers that training changes, against one process's"
REPLICAS = "equal weights, gradients and rates on all ranks"
DRAWS = "that no two ranks have the same batches or random draws"
EPOCH = "that the loaders' epoch has each of one process's samples once"
FREQUENCIES = "that the ranks draw each sample as often as one process does, within chance"
ORDER = "the order of the second epoch"
_WHY_NOT = {
    GRADIENTS: "no step could be compared",
    UPDATES: "the twin could not be given the ranks' gradients",
    EPOCH: "no epoch was listed",
    ORDER: "no loader shuffles",
}
_NO_LOADER = "no DataLoader gave it two batches in the main thread"


class NeedsControl(Exception):
    """A difference cannot be told from rounding without a control."""


class TwinVerifier:
    def __init__(self, expected_causes: Sequence[str] = ()) -> None:
        self.ledger = Ledger(expected_causes)
        self.steps = 0
        self._comparisons: list[Comparison] = []
        self._tensors: dict[str, Comparison] = {}
        self._losses: list[float | None] = []
        self._left_out: dict[str, int] = {}  # the steps that were not compared, by the reason
        self._checked: set[str] = set()
        self._stand_ins: dict[str, str] = {}
        self._streaks: dict[Hashable, Streak] = {}
        self._suspect: Violation | None = None  # it stands once the replicas are apart
        self._order, self._hyperparameters = data.RepeatedOrder(), notes.OtherHyperparameters()
        self._use = data.BatchUse()
        self._reshuffled: set[int] = set()  # the series of loaders to which one process gives a new order
        self._why_not = dict(_WHY_NOT)
        self._provisos: list[str] = []
        self._between_updates = state.BetweenUpdates()
        self._blind_spots = BlindSpots()
        self._models: set[str] = set()
        self._last: Sequence[RankUpdate] = ()
        self._shares_batches = self._is_lossy = self._has_twin = False
        self._unequal_calls: list[RankUpdate] = []  # the first step with unequal forward passes

    @property
    def world_size(self) -> int:
        return len(self._last)

    def judge(
        self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None, control: TwinUpdate | None = None
    ) -> None:
        self.steps, self._last, self._has_twin = self.steps + 1, ranks, twin is not None
        losses = [update.evidence.loss.value for update in ranks]
        is_known = all(loss is not None and math.isfinite(loss) for loss in losses)
        self._losses.append(fmean(loss or 0 for loss in losses) if is_known else None)
        for topic, text in (ranks[0].notes | (twin.notes if twin else {})).items():
            if topic.startswith(STAND_IN):
                self._stand_ins[topic] = text
            else:
                self.ledger.add(Note(text, topic))
        self._checked |= {REPLICAS, DRAWS}
        if not self._unequal_calls and len({update.calls for update in ranks}) > 1:
            self._unequal_calls = list(ranks)
        names = (*ranks[0].evidence.weights, *ranks[0].shards, *ranks[0].evidence.gradients)
        self._models |= {name.partition(SEPARATOR)[0] + SEPARATOR for name in names}
        self._judge_weights(ranks)
        self._judge_data(ranks, twin)
        self.ledger.add(*equal_rates([update.evidence for update in ranks]))
        if self.ledger.is_closed:
            return
        if apart := causes.unequal_replicas(ranks):
            self._suspect = self._suspect or apart
        if twin:
            self.ledger.add(*notes.batch_norm(twin))
            self._hyperparameters.add(ranks, twin)
            step = Step(ranks, twin, control)
            self._blind_spots.add(step)
            if not apart:
                self.ledger.add(*self._between_updates(step))
            self._judge_against_twin(step, is_explained=apart is not None)

    def on_deadlock(self, step: int, rank: int, whereabouts: str) -> None:
        self.ledger.add(data.out_of_step(step, rank, whereabouts, self._unequal_calls))

    def judge_epochs(
        self, listings: Sequence[Mapping[int, Epoch] | None], of_twin: Mapping[int, Epoch] | None
    ) -> None:
        """Each process has listed an epoch for each series of loaders that trains, or has failed to."""
        ranks, twin = [listing for listing in listings if listing is not None], of_twin or {}
        if len(ranks) < len(listings):
            self._leave_open(EPOCH, "a rank could not list its epoch")
            return
        outcomes = []
        for series in ranks[0]:
            shares = [of_rank[series] for of_rank in ranks if series in of_rank]
            are_alike = len({share.samples[:LEAST_ORDERED].tobytes() for share in shares}) == 1
            if are_alike and self._shares_batches:  # every rank loads the whole batch, and takes its slice
                shares = shares[:1]
            found = coverage.judge(shares, twin.get(series), self.steps - 1, len(ranks))
            # A loop that picks its batches may share them out itself, or do so a second time.
            if self._use.leaves_out_batches(series) and (are_alike or not found.is_wrong):
                found = coverage.Coverage(unknown="its loop takes more batches than it trains on")
            self.ledger.add(*found.observations)
            outcomes.append(found)
            if series in twin and twin[series].changes_order:
                self._reshuffled.add(series)
        unknown = [found.unknown for found in outcomes if found.unknown] if outcomes else [_NO_LOADER]
        if unknown:
            self._leave_open(EPOCH, unknown[0])
        elif any(found.is_random for found in outcomes):
            self._checked.add(FREQUENCIES)
            self._why_not[EPOCH] = "one process itself repeats or picks its samples"
        else:
            self._checked.add(EPOCH)
        self._provisos += [found.uneven for found in outcomes if found.uneven][:1]
        if not outcomes:
            self._why_not[ORDER] = _NO_LOADER

    @property
    def awaits_second_epoch(self) -> bool:
        """Whether a loader that should change its order has not been seen to begin again."""
        order = self._order
        awaited = (order.shuffled | self._reshuffled) - order.compared - order.undecided.keys()
        return bool(awaited) and not self.ledger.is_closed

    def judge_later_batches(self, batches: Sequence[Batch]) -> None:
        """These are rank 0's, from after the steps, when its epoch has been cut short."""
        self.ledger.add(*self._order(batches, self.steps, is_after_cut=True))

    def _leave_open(self, what: str, reason: str) -> None:
        subject = "its coverage of the data" if what == EPOCH else "the order of its second epoch"
        self._why_not[what] = reason
        self._provisos.append(f"{subject} is unknown, since {reason}")

    def _conclude_order(self, why_unseen: str | None) -> None:
        order = self._order
        for series in self._reshuffled:
            self.ledger.add(*order.where_one_process_shuffles(series))
        due = order.shuffled | self._reshuffled
        reasons = [order.undecided.get(series, why_unseen) for series in due - order.compared]
        if reason := next(filter(None, reasons), None):
            self._leave_open(ORDER, reason)
        elif reasons:
            self._why_not[ORDER] = "the script ends without one"
        elif due:
            self._checked.add(ORDER)

    def conclude(self, why_no_second_epoch: str | None = None) -> None:
        """The argument is None if the script has no second epoch, or if that has been seen."""
        ledger = self.ledger
        if self._suspect:
            ledger.add(self._suspect.as_doubt("No later step could confirm it."))
        for streak in self._streaks.values():
            ledger.add(*streak.close())
        self._conclude_order(why_no_second_epoch)
        ledger.add(*self._hyperparameters.notes(self._last[0].frameworks if self._last else set()))
        if self._blind_spots.has_short_types:  # the launch in float32 will compare those steps
            self._left_out.pop(_ALL_ROUNDING, None)
        is_most = sum(self._left_out.values()) > len(self._comparisons)
        for reason, count in self._left_out.items():
            text = f"{count} of {plural(self.steps, 'step')} could not be compared: {reason}"
            ledger.add(Doubt(text) if is_most else Note(text))

    def blind_spot(self) -> BlindSpot | None:
        """Returns what a further launch must look behind before the script may pass."""
        return self._blind_spots.first() if self.ledger.is_clear else None

    def look_behind(self, spot: BlindSpot, further: "TwinVerifier", failure: str | None = None) -> None:
        """Takes in what a further launch found. If it failed or could not tell, the script does not pass."""
        if not failure and further._blind_spots.has_short_types:
            failure = "some of its tensors kept their short type"
        if failure:
            text = f"{spot.hides} The script could not be checked {spot.launch}: {failure.rstrip('.')}."
            self.ledger.add(Doubt(text))
            return
        figures = "" if spot.unclipped else ", and the figures are from that launch"
        self.ledger.add(Note(f"{spot.hides} So the script was also checked {spot.launch}{figures}."))
        self.ledger.take_over(further.ledger)
        self._blind_spots = BlindSpots() if spot.unclipped else further._blind_spots
        if not spot.unclipped:
            self._comparisons, self._tensors = further._comparisons, further._tensors
            self._checked |= further._checked

    def verdict(self) -> Verdict:
        return self.ledger.verdict(checked=GRADIENTS in self._checked, lossy=self._is_lossy)

    def finding(self) -> Finding | None:
        found = self.ledger.finding
        return found and replace(
            found, tensor=found.tensor and self._short(found.tensor), message=self._short(found.message)
        )

    def notes(self) -> list[str]:
        return list(map(self._short, self.ledger.notes()))

    def _short(self, text: str) -> str:
        """Where there is only one model, its tensors go by their own names."""
        return text.replace(min(self._models), "") if len(self._models) == 1 else text

    def summary(self, command: Sequence[str]) -> ScriptCheck:
        stopped = "the check stopped at its finding" if self.ledger.finding and self._has_twin else None
        tensors = sorted(self._tensors.values(), key=_share_of_bound, reverse=True)[:_TENSORS_KEPT]
        checked, why_not = self._checked, self._why_not
        if Stage.LOCAL in self.ledger.waived:
            checked, why_not = checked - {GRADIENTS}, why_not | {GRADIENTS: "see the notes"}
        unchecked = [f"{what}: {stopped or why}" for what, why in why_not.items() if what not in checked]
        return ScriptCheck(
            list(command),
            self._comparisons,
            [replace(found, tensor=self._short(found.tensor or "")) for found in tensors],
            self._losses,
            [
                what
                for what in (GRADIENTS, UPDATES, BUFFERS, REPLICAS, DRAWS, EPOCH, FREQUENCIES, ORDER)
                if what in checked
            ],
            [*unchecked, f"anything after {plural(self.steps, 'update')}"],
            list(self._stand_ins.values()),
            provisos=self._provisos if self.verdict() in (Verdict.EQUIVALENT, Verdict.APPROXIMATE) else [],
        )

    def _judge_weights(self, ranks: Sequence[RankUpdate]) -> None:
        evidence = [update.evidence for update in ranks]
        # Only rank 0 may have called a further model.
        common = set.intersection(*(set(of_rank.weights) for of_rank in evidence))
        evidence = [replace(e, weights={n: h for n, h in e.weights.items() if n in common}) for e in evidence]
        found = list(equal_weights(evidence))
        apart = next((observation for observation in found if isinstance(observation, Violation)), None)
        if suspect := self._suspect:
            if apart or suspect.tensor in common or ranks[0].shards:
                self._suspect = None
                self.ledger.add(suspect if apart or ranks[0].shards else suspect.as_doubt(_STAYED_EQUAL))
        elif apart and not self._has_twin and self.steps == 1:
            self.ledger.add(Doubt(apart.as_doubt("They may be shards.").message, waives=tuple(Stage)))
        else:
            self.ledger.add(*found[:1])

    def _judge_data(self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> None:
        self.ledger.add(*data.skipped_batch(ranks))
        self._use.add(ranks)
        alike = next(distinct_inputs([update.evidence for update in ranks]), None)
        if isinstance(alike, Doubt) and len({update.evidence.loss.value for update in ranks}) > 1:
            batches = {repr([batch.indices for batch in update.batches]) for update in ranks}
            alike = None if len(batches) > 1 or not ranks[0].batches else alike
        inputs = frozenset(ranks[alike.rank].evidence.inputs) if isinstance(alike, Violation) else None
        self._confirm("duplicates", alike, inputs, "They may be constants, or pad an epoch's end.")
        self.ledger.add(
            *self._order(ranks[0].batches, ranks[0].evidence.step), *notes.randomness(ranks, twin)
        )
        if first := next(iter(ranks[0].batches), None):
            is_same = all(
                update.batches[:1] and update.batches[0].indices == first.indices for update in ranks
            )
            self._shares_batches |= is_same and not alike and bool(twin and twin.slices_batches)
        if not alike:
            shared, occasion = data.shared_draws(ranks, twin) or (None, None)
            key = "draws", ranks[0].optimizer
            self._confirm(key, shared, occasion, "The script may seed each draw on purpose.")

    def _judge_against_twin(self, step: Step, is_explained: bool) -> None:
        if reason := _why_not_comparable(step):
            self._left_out[reason] = self._left_out.get(reason, 0) + 1
            return
        self._comparisons.append(step.comparison())
        self._checked.add(GRADIENTS)
        for name in step.twin.errors:
            found = step.comparison(name)
            self._tensors[name] = max(self._tensors.get(name, found), found, key=_share_of_bound)
        if is_explained:
            return
        self._judge_buffers(step)
        self._judge_gradient(_minding_frozen_weights(step))
        if state.can_compare_updates(step):
            self._checked.add(UPDATES)
            key = "update", step.ranks[0].optimizer
            self._confirm(key, state.unequal_update(step), step.number, _BY_CHANCE)

    def _judge_buffers(self, step: Step) -> None:
        if not step.twin.buffers:
            return
        found = state.unequal_buffer(step)
        if found and step.twin.passes > step.ranks[0].passes:
            self.ledger.add(
                Note(
                    f"{found.message} But the twin makes more passes, so it may update it more often.",
                    found.cause,
                )
            )
        elif found and step.twin.uncertain:
            self.ledger.add(found.as_doubt(f"But {step.twin.uncertain[0]}."))
        else:
            self._checked.add(BUFFERS)
            self._confirm(("buffers", step.ranks[0].optimizer), found, step.number, _BY_CHANCE)

    def _judge_gradient(self, step: Step) -> None:
        key, found = ("gradient", step.ranks[0].optimizer), None
        if hook := step.ranks[0].compression:
            self._is_lossy = True
            self.ledger.add(Note(f"DDP's {hook} is lossy by design."))
        if not step.beyond_bounds:
            self.ledger.add(*causes.hidden_by_clipping(step))
        elif Stage.LOCAL not in self.ledger.waived and not self.ledger.is_closed:
            explanation = causes.explain(step)
            is_plain = step.comparison(step.beyond_bounds[0]).error > _LEAST_PLAIN_ERROR
            if explanation and (is_plain or step.control):
                self.ledger.add(explanation)
            elif hook:
                text = (
                    f"The gradient is further from one process's than rounding explains, and {hook} may hide "
                    "why."
                )
                self.ledger.add(Doubt(text))
            elif step.twin.uncertain and not explanation:
                self.ledger.add(Doubt(causes.inconclusive(step), Stage.LOCAL, waives=(Stage.LOCAL,)))
            elif not step.control:
                raise NeedsControl
            else:
                found = causes.unexplained(step)
        if found or not self._may_come_back(key, step):
            self._confirm(key, found, step.number, _BY_CHANCE)

    def _may_come_back(self, key: Hashable, step: Step) -> bool:
        """As a penalty does that is added on every few steps. In float32 the control is disturbed far more
        than the twin, so a large error that it does not share is no chance."""
        first = self._streaks[key].first if key in self._streaks else None
        is_plain = first is not None and first.figures["error"] > _LEAST_PLAIN_ERROR
        return is_plain and step.ranks[0].roundoff <= FLOAT32_ROUNDOFF

    def _confirm(
        self, key: Hashable, found: Violation | Doubt | None, occasion: Hashable, excuse: str
    ) -> None:
        """A violation stands once it has come on several steps in a row."""
        if isinstance(found, Doubt) or (found and self.ledger.expects(found)):
            self.ledger.add(found)
            found = None
        if found or key in self._streaks:
            streak = self._streaks.setdefault(key, Streak(_STEPS_THAT_CONFIRM, excuse))
            self.ledger.add(*streak.add(found, occasion))
            if not streak.first:
                del self._streaks[key]


def _apart(step: Step) -> set[str]:
    first, *others = (update.evidence.weights for update in step.ranks)
    return {name for name, digest in first.items() if any(o.get(name, digest) != digest for o in others)}


def _minding_frozen_weights(step: Step) -> Step:
    apart = sorted(_apart(step))
    reasons = [f"{name} differs between the ranks, and the twin has only rank 0's" for name in apart[:1]]
    return replace(step, twin=replace(step.twin, uncertain=step.twin.uncertain + reasons))


def _why_not_comparable(step: Step) -> str | None:
    if step.ranks[0].was_skipped or step.twin.was_skipped:
        return "the gradient scaler skipped them."
    if _apart(step).difference(step.ranks[0].evidence.may_differ):  # as an expected cause may leave them
        return "the ranks' weights were apart, and the twin has only rank 0's."
    if not math.isfinite(step.error + step.norm + step.bound):
        return "the gradient was not finite."
    if not (step.norm or step.error):
        return "the gradient is zero, so the model is not learning. Look at the loss."
    if step.bound > _WIDEST_BOUND * step.norm > 0:
        return _ALL_ROUNDING
    return None


def _share_of_bound(comparison: Comparison) -> float:
    return comparison.error / (comparison.bound or 1e-30)

"""Judges a checked script's data: the batches and draws of each step, and then the epochs of its loaders."""

from collections import Counter
from collections.abc import Mapping, Sequence

from bench.verify.evidence.twin import Batch, Epoch, RankUpdate, TwinUpdate
from bench.verify.ledger import Doubt, Violation
from bench.verify.rules import coverage, loaders, replicas
from bench.verify.rules import twin as rules
from bench.verify.twin import checklist as items
from bench.verify.twin.findings import ScriptLedger

_NO_LOADER = "no DataLoader gave it two batches"


class DataJudge:
    """Tells the ledger and the checklist what the ranks' data shows."""

    def __init__(self, ledger: ScriptLedger, checklist: items.Checklist) -> None:
        self._ledger = ledger
        self._checklist = checklist
        self._steps = 0
        self._order = loaders.RepeatedOrder()
        self._loaded = Counter[int]()  # the ranks' batches in training, by series
        self._passes = 0  # that they made meanwhile
        self._shares_batches = False  # every rank loads the whole batch, and takes its slice
        self._unequal_calls: Sequence[RankUpdate] = ()  # the first step with unequal forward passes

    def judge(self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> None:
        """Judge one step."""
        ledger, first = self._ledger, ranks[0]
        self._steps += 1
        self._checklist.checked.add(items.DRAWS)
        if not self._unequal_calls and len({update.calls for update in ranks}) > 1:
            self._unequal_calls = ranks
        ledger.add(*loaders.skipped_batch(ranks))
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
        ledger.add(*ledger.streak("inputs", replicas.MAY_BE_CONSTANTS).add(alike, inputs))
        ledger.add(*self._order(first.batches, first.evidence.step))
        ledger.add(*rules.dropout_notes(ranks, shares_masks=bool(twin and twin.shares_masks)))
        if alike:
            return
        if twin and twin.slices_batches and all(update.batches for update in ranks):
            self._shares_batches |= all(u.batches[0].indices == first.batches[0].indices for u in ranks)
        shared, occasion = loaders.shared_draws(ranks, twin) or (None, None)
        streak = ledger.streak(("draws", first.optimizer), "The script may seed each draw on purpose.")
        ledger.add(*streak.add(shared, occasion))

    def on_deadlock(self, step: int, rank: int, whereabouts: str) -> None:
        self._ledger.add(loaders.out_of_step(step, rank, whereabouts, self._unequal_calls))

    def judge_epochs(
        self, listings: Sequence[Mapping[int, Epoch] | None], of_twin: Mapping[int, Epoch] | None
    ) -> None:
        """Judge the epoch that each process has listed for each series of loaders. None means it failed."""
        checklist = self._checklist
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
        return bool(self._order.unconfirmed - self._order.undecided.keys()) and not self._ledger.is_closed

    def judge_later_batches(self, batches: list[Batch]) -> None:
        """Judge the batches that rank 0 takes after the steps, when its epoch has been cut short."""
        self._ledger.add(*self._order(batches, self._steps, is_after_cut=True))

    def conclude(self, why_no_second_epoch: str | None) -> None:
        """Decide on the order of the second epoch. Give no reason if there is none, or if it was seen."""
        order, checklist = self._order, self._checklist
        self._ledger.add(*order.where_one_process_shuffles())
        reasons = [order.undecided.get(series, why_no_second_epoch) for series in order.unconfirmed]
        if any(reasons):
            checklist.leave_open(items.ORDER, next(filter(None, reasons)))
        elif reasons:
            checklist.why_not[items.ORDER] = "the script ends without one"
        elif order.shuffled or order.reshuffled:
            checklist.checked.add(items.ORDER)

    def _judge_series(
        self, series: int, listings: Sequence[Mapping[int, Epoch]], twin: Epoch | None
    ) -> coverage.Coverage:
        shares = [listing[series] for listing in listings if series in listing]
        are_alike = len({share.samples[: loaders.LEAST_ORDERED].tobytes() for share in shares}) == 1
        if are_alike and self._shares_batches:
            shares = shares[:1]
        found = coverage.judge(shares, twin, self._steps - 1, len(listings))
        # A loop that picks its batches may share them out itself, or do so a second time.
        if self._loaded[series] > 1.5 * self._passes and (are_alike or not found.is_wrong):
            found = coverage.Coverage(unknown="its loop takes more batches than it trains on")
        self._ledger.add(*found.observations)
        if twin and twin.changes_order:
            self._order.reshuffled.add(series)
        return found

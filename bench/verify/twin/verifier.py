"""Gives the verdict on one launch of a script, in the launcher.

The launcher calls `judge` for each step, then hands the loaders' listings to `data`, and calls `conclude`.
Three judges apply the rules: to the data, among the ranks, and against the twin. They share one ledger.
If a further launch must look behind a blind spot, it has a verifier of its own, which `look_behind` takes in.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from statistics import fmean

from bench.errors import plural
from bench.probe.arrangement import Arrangement
from bench.probe.models import SEPARATOR
from bench.probe.stand_ins import STAND_IN
from bench.records import Cause, Finding, ScriptCheck, Verdict
from bench.verify.evidence.twin import RankUpdate, TwinStep, TwinUpdate
from bench.verify.ledger import Doubt, Note, Stage
from bench.verify.twin import checklist as items
from bench.verify.twin import in_step
from bench.verify.twin.blind_spots import BlindSpot, BlindSpots
from bench.verify.twin.data_judge import DataJudge
from bench.verify.twin.findings import ScriptLedger
from bench.verify.twin.replica_judge import ReplicaJudge
from bench.verify.twin.step_judge import StepJudge


class TwinVerifier:
    """Judges one launch of a script."""

    def __init__(self, expected_causes: Sequence[str] = ()) -> None:
        self.ledger = ScriptLedger(expected_causes)
        self.checklist = items.Checklist()
        self.data = DataJudge(self.ledger, self.checklist)
        self.steps = self.world_size = 0
        self._replicas = ReplicaJudge(self.ledger)
        self._against_twin = StepJudge(self.ledger, self.checklist)
        self._losses: list[float | None] = []
        self._stand_ins: dict[str, str] = {}
        self._arrangement = Arrangement()
        self._prefixes: set[str] = set()  # of the tensors' names, one for each model

    def judge(
        self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None, control: TwinUpdate | None = None
    ) -> None:
        """Judge one step. Without a twin, the ranks are only held against each other."""
        ranks = in_step.as_exchanged(ranks, twin)
        self._record(ranks, twin)
        self._replicas.judge_weights(ranks, has_twin=twin is not None)
        self.data.judge(ranks, twin)
        if self.ledger.is_closed or self.ledger.has_nothing_but_data(ranks[0].evidence.step):
            return
        ranks_agree = self._replicas.judge_update(ranks)
        if twin:
            self._against_twin.judge(TwinStep(ranks, twin, control), ranks_agree)

    def conclude(self, why_no_second_epoch: str | None = None) -> None:
        """Decide all that was waiting. Give no reason if there is no second epoch, or if it was seen."""
        self._replicas.conclude()
        self.ledger.close_streaks()
        self.data.conclude(why_no_second_epoch)
        self._against_twin.conclude(self.steps)

    def blind_spot(self) -> BlindSpot | None:
        """Return what a further launch must look behind, if that could still show a mistake in a gradient."""
        ledger, spots = self.ledger, self._against_twin.blind_spots
        can_compare = items.GRADIENTS in self.checklist.checked or spots.has_short_types
        is_worth_it = ledger.is_open(Stage.LOCAL) and can_compare if ledger.findings else ledger.is_clear
        return spots.first() if is_worth_it else None

    def look_behind(self, spot: BlindSpot, further: "TwinVerifier", failure: str | None = None) -> None:
        """Take in what a further launch found. If it failed or could not tell, the script does not pass."""
        self._against_twin.blind_spots = BlindSpots()
        failure = failure or further.why_in_vain()
        if failure:
            text = f"{spot.hides} The script could not be checked {spot.launch}: {failure.rstrip('.')}."
            self.ledger.add(Doubt(f"{text} {spot.way_out}"))
            return
        figures = "" if spot.unclipped else ", and the figures are from that launch"
        self.ledger.add(Note(f"{spot.hides} So the script was also checked {spot.launch}{figures}."))
        self.ledger.take_over(further.ledger, f"Checked {spot.launch}")
        if not spot.unclipped:
            self._against_twin.blind_spots = further._against_twin.blind_spots
            self.checklist.take_figures(further.checklist)

    def verdict(self) -> Verdict:
        is_checked = items.GRADIENTS in self.checklist.checked
        return self.ledger.verdict(checked=is_checked, lossy=self._against_twin.is_lossy)

    def findings(self) -> list[Finding]:
        """Return the findings that do not follow from each other, in the order in which they were made."""
        return [
            replace(
                found, tensor=found.tensor and self._short(found.tensor), message=self._short(found.message)
            )
            for found in self.ledger.findings
        ]

    def finding(self) -> Finding | None:
        return next(iter(self.findings()), None)

    def notes(self) -> list[str]:
        return list(map(self._short, self.ledger.notes()))

    def summary(self, command: Sequence[str]) -> ScriptCheck:
        """Return the record's account of what was checked, and with what figures."""
        checklist, ledger = self.checklist, self.ledger
        checked, why_not = checklist.checked, dict(checklist.why_not)
        if Stage.LOCAL in ledger.settled_from:
            why_not |= dict.fromkeys([items.GRADIENTS, items.UPDATES], "a finding left nothing to compare")
        if Stage.LOCAL in ledger.waived:
            waived = [items.GRADIENTS]
            if ledger.is_closed:
                waived += [items.REPLICAS, items.DRAWS, items.ORDER]
            checked, why_not = checked.difference(waived), why_not | dict.fromkeys(waived, "see the notes")
        unchecked = [f"{item}: {why}" for item, why in why_not.items() if item not in checked]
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
            doubts=[self._short(note) for note in ledger.notes() if note in ledger.doubts],
            **asdict(self._arrangement),
        )

    def why_in_vain(self) -> str | None:
        """Return why this launch, as a further one, says nothing about the script as it is written."""
        if self._against_twin.blind_spots.has_short_types:
            return "some of its tensors kept their short type"
        if self.ledger.has_found(Cause.OUT_OF_STEP):  # which they were not in the first
            return "its ranks then fell out of step"
        if items.GRADIENTS not in self.checklist.checked and not self.ledger.findings:
            reason = next(iter(self.ledger.doubts), "no step could be compared")
            return reason[0].lower() + reason[1:]
        return None

    def _short(self, text: str) -> str:
        """Drop the model's name from its tensors' names, if there is only one model."""
        return text.replace(min(self._prefixes), "") if len(self._prefixes) == 1 else text

    def _record(self, ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> None:
        """Keep what the summary needs of a step."""
        self.steps += 1
        self.world_size = len(ranks)
        self._arrangement = ranks[0].arrangement
        self.checklist.checked.add(items.REPLICAS)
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
        names = (*ranks[0].evidence.weights, *ranks[0].shards, *ranks[0].evidence.gradients)
        self._prefixes |= {name.partition(SEPARATOR)[0] + SEPARATOR for name in names}

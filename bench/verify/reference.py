"""What a correct run would do, and which of its steps are replayed."""

from dataclasses import dataclass

import xxhash

from bench.training.recipe import Recipe
from bench.verify.bounds import Promise
from bench.workloads.plan import Plan
from bench.workloads.workload import Workload

FIRST_STEPS = 3
ONE_STEP_IN = 200
# Very short epochs are nearly all boundary, so after the first ones only some are replayed.
FIRST_BOUNDARIES = 2
LEAST_STEPS_BETWEEN_BOUNDARIES = 30


@dataclass(frozen=True)
class Reference:
    workload: Workload
    plan: Plan
    recipe: Recipe
    promise: Promise
    seed: int
    every_step: bool
    expected_causes: tuple[str, ...] = ()

    def replays(self, step: int) -> bool:
        plan = self.plan
        place = plan.place(step)
        if self.every_step or step < plan.first_step + FIRST_STEPS or place.ends_run:
            return True
        stride = -(-LEAST_STEPS_BETWEEN_BOUNDARIES // plan.steps_per_epoch)
        for boundary in [place.epoch] * (place.start == 0) + [place.epoch + 1] * place.ends_epoch:
            if boundary <= FIRST_BOUNDARIES or boundary % stride == 0:
                return True
        return xxhash.xxh3_64_intdigest(b"check %d,%d" % (self.seed, step)) % ONE_STEP_IN == 0

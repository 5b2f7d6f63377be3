"""Which steps `check=auto` replays."""

import xxhash

from bench.harness.workloads.plan import Plan

FIRST_STEPS = 3
ONE_STEP_IN = 200
# Very short epochs are nearly all boundary, so after the first ones only some are replayed.
FIRST_BOUNDARIES = 2
LEAST_STEPS_BETWEEN_BOUNDARIES = 30


def is_replayed(plan: Plan, seed: int, step: int) -> bool:
    place = plan.place(step)
    if step < plan.first_step + FIRST_STEPS or place.ends_run:
        return True
    stride = -(-LEAST_STEPS_BETWEEN_BOUNDARIES // plan.steps_per_epoch)
    for boundary, is_beside in ((place.epoch, place.start == 0), (place.epoch + 1, place.ends_epoch)):
        if is_beside and (boundary <= FIRST_BOUNDARIES or boundary % stride == 0):
            return True
    return xxhash.xxh3_64_intdigest(b"check %d,%d" % (seed, step)) % ONE_STEP_IN == 0

from typing import Any

from bench.probe.stand_ins import ON_CPU as ON_CPU  # moved
from bench.probe.stand_ins import cuda


def StandIn(spec: Any, notes: dict[str, str]) -> cuda.StandIn:
    return cuda.StandIn(spec.gpus, spec.gpus_seen, notes)

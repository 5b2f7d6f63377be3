from typing import Any

from bench.probe import positions
from bench.probe.positions import COLLECTIVES as COLLECTIVES  # moved
from bench.probe.positions import DUMP_STACK as DUMP_STACK  # moved

read_position: Any = positions.read_position

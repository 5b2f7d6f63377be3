from bench.config.validate import Allocation as Allocation  # moved
from bench.config.validate import resolve_layout as resolve_layout  # moved

from bench.parallel.byteps.source import PATCHES as PATCHES  # moved

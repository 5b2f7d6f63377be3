from bench.parallel.byteps.source import SUMMING_RELEASE

RELEASE = SUMMING_RELEASE  # transitional

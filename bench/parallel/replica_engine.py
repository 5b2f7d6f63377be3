"""Goes once harness/preflight/backend.py makes `ddp.DdpEngine` itself."""

from bench.parallel.engine import EngineFactory


def replicated(make_engine: EngineFactory) -> EngineFactory:
    return make_engine

from bench.parallel.byteps.transport import session as session  # moved

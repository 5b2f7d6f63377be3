from bench.verify.replay.probe import RunProbe as RunProbe  # moved

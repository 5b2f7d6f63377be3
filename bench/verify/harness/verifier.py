from bench.verify.replay.verifier import RunVerifier as RunVerifier  # moved

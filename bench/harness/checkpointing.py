from bench.harness.checkpoint import Checkpointer as Checkpointer  # moved

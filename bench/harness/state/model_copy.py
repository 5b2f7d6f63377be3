from bench.harness.model_copy import ModelCopy as ModelCopy  # moved

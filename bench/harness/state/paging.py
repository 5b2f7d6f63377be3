from bench.harness.model_copy import PagedWeights as PagedWeights  # moved
from bench.harness.model_copy import Spill as Spill  # moved
from bench.harness.model_copy import tensor_list as tensor_list  # moved

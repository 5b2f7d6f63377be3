from bench.harness.state.paging import Spill as Spill  # moved
from bench.harness.state.paging import tensor_list as tensor_list  # moved

from bench.parallel.byteps.toolchain import find_cuda as find_cuda  # moved

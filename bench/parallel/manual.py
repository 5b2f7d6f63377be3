from bench.parallel.transport import TorchTransport as TorchTransport  # moved

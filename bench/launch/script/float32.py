from bench.probe.stand_ins.float32 import Float32 as Float32  # moved

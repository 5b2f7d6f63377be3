from bench.records.benchmark import BenchmarkRecord as BenchmarkRecord  # moved

from bench.verify.rules import coverage as coverage  # moved

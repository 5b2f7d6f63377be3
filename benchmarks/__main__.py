"""Lockstep's own benchmarks. Run nothing else on the machine meanwhile."""

import argparse
from pathlib import Path

from bench.parallel.byteps.builder import ensure_built
from bench.system.environment import machine
from benchmarks.catalogue import BENCHMARKS, ROUNDS
from benchmarks.figures import BenchmarkRecord

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--rounds", type=int, help="launches of each variant; by default as published")
parser.add_argument("--out", type=Path, metavar="DIR", help="keep each one's values there, as NAME.json")
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {min(unknown)}. Use: {', '.join(BENCHMARKS)}")
if options.rounds is not None and options.rounds < 1:
    parser.error("--rounds must be 1 or more")

ensure_built()
facts = machine()
print("{cpu}, {cores} cores, Python {python}, torch {torch}".format(**facts))
print("Figures are medians over launches, with their interval (95% from six launches on).")
for name in options.names or BENCHMARKS:
    benchmark, figures = BENCHMARKS[name], []
    print(f"\n{name}: {benchmark.__doc__}", flush=True)
    for figure in benchmark(options.rounds or ROUNDS[benchmark]):
        print(figure, flush=True)
        figures.append(figure)
    if options.out:
        BenchmarkRecord(benchmark.__doc__, facts, figures).write(options.out / f"{name}.json")

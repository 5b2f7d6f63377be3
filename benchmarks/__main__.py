"""Lockstep's own benchmarks. Run nothing else on the machine meanwhile."""

import argparse

from bench.backends.byteps.builder import ensure_built
from bench.system.environment import machine
from benchmarks import answers, costs, diagnoses, networks, norms, scripts, tuned

BENCHMARKS = {
    f.__name__: f
    for f in (
        costs.overhead,
        costs.startup,
        costs.checking,
        costs.growth,
        tuned.loopback,
        tuned.crossing,
        tuned.computing,
        tuned.within_nodes,
        tuned.wire,
        tuned.idle,
        norms.statistics,
        answers.watching,
        scripts.checking_scripts,
        scripts.long_check,
        answers.predicting,
        answers.reporting,
        answers.alarms,
        diagnoses.diagnoses,
        networks.network,
        networks.network_time,
    )
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}; all by default")
parser.add_argument("--rounds", type=int, default=6, help="launches of each variant; cheap ones take more")
options = parser.parse_args()
if unknown := set(options.names) - set(BENCHMARKS):
    parser.error(f"there is no benchmark {min(unknown)}. Use: {', '.join(BENCHMARKS)}")
if options.rounds < 1:
    parser.error("--rounds must be 1 or more")

ensure_built()
print("{cpu}, {cores} cores, Python {python}, torch {torch}".format(**machine()))
print("Figures are medians over launches, with their interval (95% from six launches on).")
for name in options.names or BENCHMARKS:
    print(f"\n{name}: {BENCHMARKS[name].__doc__}", flush=True)
    BENCHMARKS[name](options.rounds)

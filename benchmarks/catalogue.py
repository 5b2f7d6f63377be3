"""Every benchmark, with the rounds in which it is published. Each is a generator of `Figure`s."""

from benchmarks import answers, costs, diagnoses, networks, norms, scripts, tuned

ROUNDS = {
    costs.overhead: 4,
    costs.startup: 3,
    costs.checking: 6,
    costs.growth: 1,
    costs.exact_reduction: 6,
    tuned.loopback: 3,
    tuned.crossing: 3,
    tuned.computing: 3,
    tuned.within_nodes: 3,
    tuned.wire: 3,
    tuned.idle: 1,
    norms.statistics: 3,
    answers.watching: 24,
    scripts.checking_scripts: 3,
    scripts.long_check: 1,
    answers.predicting: 6,
    answers.reporting: 3,
    answers.alarms: 6,
    diagnoses.diagnoses: 6,
    networks.network_faults: 1,
    networks.network_compute: 1,
    networks.network_time: 3,
}
BENCHMARKS = {benchmark.__name__: benchmark for benchmark in ROUNDS}

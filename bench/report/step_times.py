from bench.report.speed import Hosts as Hosts  # moved
from bench.report.speed import find_shift as find_shift  # moved
from bench.report.speed import find_straggler as find_straggler  # moved
from bench.report.speed import percentiles as percentiles  # moved

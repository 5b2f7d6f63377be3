from bench.report.scaling import Efficiency as Efficiency  # moved
from bench.report.scaling import by_work as by_work  # moved
from bench.report.scaling import efficiencies as efficiencies  # moved
from bench.report.scaling import layouts as layouts  # moved

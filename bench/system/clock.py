from bench.system.processes import LONGEST_SLEEP as LONGEST_SLEEP  # moved
from bench.system.processes import Deadline as Deadline  # moved

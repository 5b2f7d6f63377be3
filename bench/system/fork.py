from bench.system.processes import die_with_parent as die_with_parent  # moved
from bench.system.processes import in_child as in_child  # moved
from bench.system.processes import name_process as name_process  # moved
from bench.system.processes import signal_on_parent_death as signal_on_parent_death  # moved

from bench.system.processes import reserved_port as reserved_port  # moved

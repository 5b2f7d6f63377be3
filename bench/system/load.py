from bench.system.environment import OtherPrograms as OtherPrograms  # moved

from bench.probe.frames import is_script as is_script  # moved

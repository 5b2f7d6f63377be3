from bench.system.console import run_and_report as run_and_report  # moved

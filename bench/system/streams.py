from bench.system.console import unfailing_streams as unfailing_streams  # moved

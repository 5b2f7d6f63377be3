from bench.probe.mailbox import QUIT as QUIT  # moved

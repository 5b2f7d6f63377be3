from bench.probe.sandbox.in_script import install

note_attempts = install  # moved

"""The keys that users type, and the way from them to validated, frozen configs. It needs no torch.

A command line becomes a `Request` (request.py). For that, Hydra composes a `Config` for each run
(hydra_config.py), whose values are checked one by one (settings.py) and then together (validate.py).

- schema.py declares every key of a run, and check.py those of `check`, whose launch line launch_line.py
  reads.
- own_files.py, hydra_keys.py and deletions.py serve Hydra's users: their files, `hydra.run.dir` and `~key`.
- fields.py turns a config into the plain data that records keep, and command.py back into a command line.
- target.py splits a paced run with `target_accuracy` into a real training and a timing.
- links.py, changes.py and factories.py interpret the keys whose values have a syntax of their own.
"""

"""Starts a user's script on its ranks, in a sandbox, and supervises it. It knows nothing of verdicts.

Whoever uses it opens a `Script` (launch.py), has `launched` (starting.py) make a `Launch`, and polls a
`Supervisor` while reading what its listener posts to the mailbox. On `Relaunch` it makes another launch.
`bench.launch.check` is such a user. line.py follows a launch line up to its workers, and variables.py gives
each process its environment.
"""

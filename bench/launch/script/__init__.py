"""Starts a user's script on its ranks, in a sandbox, and supervises it. It knows nothing of verdicts.

Whoever uses it opens a `Script`, makes a `Launch`, and polls a `Supervisor` while reading what its listener
posts to the mailbox. On `Relaunch` it makes another launch. `bench.launch.check` is such a user.
"""

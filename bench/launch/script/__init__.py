"""Starts a user's script on its ranks, in a sandbox, and supervises it. It knows nothing of verdicts.

- `launch` starts the processes, and names the listener that `site/sitecustomize.py` puts into each.
- `supervisor` says whether the ranks run on, have ended or are stuck, and explains a failure.
- `whereabouts` knows where each rank is, and whether they are all waiting for each other.
- `hindrances` finds out when the sandbox or a full disk is what holds the script back.
- `standard_input` gives the launcher's input to every process.

Whoever uses it opens a `Script`, makes a `Launch`, and polls a `Supervisor` while reading what its listener
posts to the mailbox. On `Relaunch` it makes another launch. `bench.launch.check` is such a user.
"""

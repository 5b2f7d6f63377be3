"""Checks a script against its twin: the same script as one process, which is fed all the ranks' samples.

`listener` starts a `Recorder` in each rank, which posts every update to a mailbox. The `Twin` makes that
update from the same weights and posts how it compares. Both follow the script as `updates` describes, and
judge nothing. The launcher's `TwinVerifier` applies the rules to what they post.
"""

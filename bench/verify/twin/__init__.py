"""Checks a script against its twin: the same script as one process, which is fed all the ranks' samples.

A `Recorder` in each rank posts every update to a mailbox. The `Twin` makes that update from the same weights
and posts how it compares. The launcher's `TwinVerifier` applies the rules to both.
"""

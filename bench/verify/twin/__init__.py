"""Checks a script against its twin: the same script as one process, which is fed all the ranks' samples.

A `Recorder` in each rank posts every update to a mailbox. The `Twin` makes that update from the same weights
and posts how it compares. Both are listeners of the probe, and judge nothing. The launcher's `TwinVerifier`
applies the rules to what they post.

    listener          what a launch starts in each of the script's processes
    updates           what both sides make of the probe's events: one `Update` for each step
    operations        the operations in which a twin would differ for no fault of the script's
    protocol          what each process is told to be, and what a rank hands the twin
    recorder          the ranks' side, with loader_recording for their batches
    twin              the twin's side, with loader_feeding for its batches
    handover, layout  give the twin the ranks' inputs and random draws, row by row
    listing           lists a whole epoch of a loader, after the steps
    verifier          judges it all in the launcher, with checklist and blind_spots
"""

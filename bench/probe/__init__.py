"""How Lockstep sees into a training loop that somebody else wrote. It knows nothing of verdicts.

A user of the probe subclasses `hooks.Listener`. `bench.watch` and both sides of `check` do so.

    hooks       the one set of hooks: module calls, backward passes, optimizer steps and data loaders
    models      finds models and optimizers, unwraps them, and names their modules alike in every process
    shards      reads a process's part of each tensor and of its local gradient, under any sharding
    loaders     reads a DataLoader's samples before collation, and its samplers
    generators  reads the random number generators
    frames      tells the script's own code from its libraries'
    private/    the one place for torch's private names

These serve a script that Lockstep has launched:

    inject      starts the listener that the launch names, in each of the script's processes
    mailbox     the folder through which those processes and the launcher talk
    positions   where each rank is, for a hang or a crash
    endings     whether the script finished its training or quit
    frameworks  what Accelerate, the Trainer, Lightning and DeepSpeed need to run here
    sandbox/    keeps the script from changing files or reaching the network
    stand_ins/  what runs in place of GPUs, NCCL and 16-bit types
"""

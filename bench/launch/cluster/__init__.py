"""Runs on real hosts, where torchrun, Slurm, mpirun or compose starts a launcher for each rank or container.

Each such launcher is a member of the job. Rank 0's is the lead: it runs the command as on one machine, and
tells the others, the followers, which processes to fork.

- `membership` reads from the environment which member this is, and knows the host's network cards.
- `joining` is where every member enters, and is all that a follower does.
- `lead` is the `Launcher` that spreads a run over the members.
- `members` is the lead's view of the others: who has joined, and how their processes are doing.
- `protocol` has the messages, and the channel that carries them.
"""

"""Runs on real hosts, where torchrun, Slurm, mpirun or compose starts a launcher for each rank or container.

Each such launcher is a member of the job, and enters through `joining`. Rank 0's is the lead: it runs the
command as on one machine, and tells the others, the followers, which processes to fork.
"""

"""`python -m bench check`, in the launcher: runs a script on its ranks and as their twin, and judges it.

`bench.launch.script` starts and supervises the processes, and `bench.verify.twin` has the rules.
"""

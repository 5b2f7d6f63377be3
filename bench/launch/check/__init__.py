"""`python -m bench check`, in the launcher: runs a script on its ranks and as their twin, and judges it.

- `launches` makes as many launches as the script needs, and writes the record.
- `judging` follows one launch, and hands what its processes post to the verifier.

`bench.launch.script` starts and supervises the processes, and `bench.verify.twin` has the rules.
"""

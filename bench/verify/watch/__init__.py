"""`bench.watch`: the checks that the ranks can make on each other, inside a loop whose intent is unknown.

`context` has `watch` itself, whose `watcher` finds the optimizers and picks the steps to check. On such a
step a `probe` gathers this rank's evidence, from the `trainee`, its `gradients` and its `losses`. The ranks
share that in a `meeting`, and the `verifier` applies the rules to it, with `exchange` for the gradients.
"""

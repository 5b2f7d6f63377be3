"""Our own training loop, which knows every step in advance and so can be timed, replayed and resumed.

- spec.py says what a run is to compute. trainer.py sets one process up for it, and loop.py takes the steps.
- recipe.py and loss_scale.py turn a gradient into an update. statistics.py measures gradients
  for the rates that depend on them, and adaptdl.py does so with another library, for comparison.
- stopwatch.py, memory.py and journal.py measure the steps, and reporting.py passes the results on.
- callback.py is how all else joins in: evaluation.py, adaptive_batch.py, checkpoint.py and the verifier.
- rank_state.py and backend_state.py follow what a user's model or backend keeps besides the weights, with
  the help of state/. gathering.py makes whole tensors of an engine's shards.
- model_copy.py is the second model, on which the preflight and the verifier repeat a pass.
- workloads/ has the models, the data and the plan of steps. preflight/ tries the user's code before a run,
  and faults/ has the mistakes that can be injected into one.
"""

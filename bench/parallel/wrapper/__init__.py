"""`bench.parallelize`: the backends `bucketed` and `byteps`, around a model in anybody's loop.

- entry.py is that function. It refuses what cannot work, joins the job and chooses the options.
- model.py is the model that it returns, which tells passes.py of each forward pass.
- passes.py follows the backward passes by hooks, and drives the exchange. buffers.py keeps the buffers equal.
- stepping.py hooks the optimizers, which stay the user's own objects.
- lifetime.py frees what a wrapper held, once the script has dropped it or ends.
- driven.py is the engine through which our own loop drives the same wrapper.
"""

"""A run that trains the user's own script under a chosen backend, in place of our loop.

It is prepared, deployed and recorded like any other run. But its worker does not train: it starts the
script's ranks in a sandbox, by `bench.launch.script`, and turns what they report into the run's steps.

Outside the script:

- pilot.py records the pace of a paced one, once `bench.launch.prepare_script` has made its spec.
- supervising.py is that worker, and attempts.py starts it again for as long as the script needs that.

Inside each of its ranks:

- rank.py installs the rest, swaps DDP's exchange for the backend's, and ends the training.
- timer.py splits each step into its phases, and pacer.py holds each layer up until its time is over.
- loading.py slows the loading down, as far as the pace and the links have been.
- survey.py finds out what the script trains and how, and watching.py gives the verdict on its exchange.

protocol.py has what the two sides tell each other.
"""

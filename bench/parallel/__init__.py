"""The backends, as a library: ways for several ranks to train one model. They know nothing of our loop.

Our own loop drives an `Engine`, which it makes from a model, an optimizer's factory and an `EngineConfig`.
A user's script calls `parallelize`, in entry.py, or keeps its DDP and has swap/ give that another exchange.

- engine.py is that interface, and barrier.py decides in which steps a loop need not wait for the update.
- serial, allreduce, ddp (with PowerSGD and ZeRO), fsdp, deepspeed, custom, byteps/ and horovod/ are backends,
  and distributed.py is their common base. Read allreduce.py first, and then bucketed.py.
- bucketed.py is the exchange of `bucketed` and `byteps`. wrapper/ drives it from any loop, and crossing/
  lets it go on into the next step.
- methods/ has the backends that send less: top-k and local SGD.
- transport/ moves tensors between ranks, and sparse.py sparse ones. exact.py takes the rounding out of a sum.
- job.py and roll_call.py join a script's ranks. building/ builds a library; services.py says what it runs.
- own_scripts.py serves a script that is written for Horovod or BytePS itself, with the help of staging.py.
- registry.py says what each backend can do, and with swap/for_run.py is all that reads a run's `Config`.
- gradients.py has small jobs on a model's gradients.
- cuts.py, limits.py and rank_order.py are arithmetic that needs no torch, for `predict` and `report` too.
"""

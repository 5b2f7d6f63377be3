"""The backends, as a library: ways for several ranks to train one model. They know nothing of our loop.

A loop drives an `Engine`, which it makes from a model, an optimizer's factory and an `EngineConfig`.

- engine.py is that interface, and barrier.py decides in which steps a loop need not wait for the update.
- serial, allreduce, bucketed, ddp (with PowerSGD and ZeRO), fsdp, deepspeed, custom and byteps/ are the
  backends, and distributed.py is their common base. Read allreduce.py first, and then bucketed.py.
- crossing/ lets a step's exchange go on into the next step, and exact.py takes the rounding out of it.
- transport.py moves tensors between ranks, and gradients.py has small jobs on a model's gradients.
- registry.py says what each backend can do, and is the only module that reads a run's `Config`.
- cuts.py and limits.py are arithmetic that needs no torch, for `predict` and `report` too.
"""

"""Patches to torch, inside a script's process, that give the script something else than it asks for.

- `process_group` has its ranks meet in a private file, whatever address it names.
- `cuda` runs it on the CPU or on one shared GPU, and over gloo, though it names `cuda` and `nccl`.
- `float32` raises its 16-bit types.

Each lasts for the life of the process. A listener installs those that its launch needs.
"""

STAND_IN = "stand-in"  # begins the topic of a note on what ran in place of what the script asked for
ON_CPU = "The CPU stood in for the GPUs, with CUDA's autocast and gradient scaler off."

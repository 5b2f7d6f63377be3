"""Patches to torch, inside a script's process, that give the script something else than it asks for.

Each lasts for the life of the process. A listener installs those that its launch needs.
"""

STAND_IN = "stand-in"  # begins the topic of a note on what ran in place of what the script asked for
ON_CPU = "The CPU stood in for the GPUs, with CUDA's autocast and gradient scaler off."

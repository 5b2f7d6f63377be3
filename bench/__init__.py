"""Lockstep: does this data-parallel backend train the same model, and how fast?"""

__version__ = "0.1.0"

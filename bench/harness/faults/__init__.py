"""Mistakes of distributed training that `fault=NAME` injects into a real run, to show that they are caught.

A fault changes the trainer's copy of the spec, and the verifier is not told. catalogue.py names them all.
engines.py has those in the exchange and the update, and data.py those in the samples and their weights.
"""

from bench.probe.hooks import Unwatchable as Unwatchable  # moved
from bench.verify.watch.meeting import Meeting as Meeting  # moved

Rendezvous = Meeting

from bench.verify.twin.updates import UpdateListener

Probe = UpdateListener

"""The probe for someone else's loop, whose intent is unknown: `bench.watch`."""

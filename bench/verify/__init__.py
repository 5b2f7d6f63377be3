"""The verifier: a probe gathers evidence, rules turn it into observations, and the ledger makes the verdict.

`harness` probes our own loop and `watch` someone else's. Each feeds the rules that its evidence allows.
"""

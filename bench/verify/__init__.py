"""The verifier, which decides whether several ranks train what one process would.

All three ways of checking go through the same four steps:

1. `evidence` is what each process saw of one step, as plain data.
2. `rules` hold the evidence of all ranks against each other, or against a reference.
3. `causes` find the known mistake that explains a wrong gradient.
4. `ledger` collects what was observed, and gives the verdict.

They differ in where the evidence comes from. `replay` checks our own loop, whose plan is known, by computing
steps again. `watch` compares the ranks of a user's script with each other while it runs. `twin` compares them
with the same script run as one process. None of the three imports another.

The mathematics that they share is in `bounds`, `elementwise` and `sketch`. Apart from the verdict,
`whole_batch` says whether splitting a batch into micro-batches changes its gradient.
"""

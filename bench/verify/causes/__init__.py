"""Names the mistake behind a wrong gradient, from the numbers alone.

Most mistakes give some other weighted sum of the same parts: the ranks' gradients, or their micro-batches'.
So each known mistake is a candidate that predicts a gradient, with weights that are either fixed or found by
`fitting`. The first candidate that leaves no more than rounding of the difference names the cause.

The candidates are listed by what the gradient is held against: the mean of the ranks' own in `exchange`, a
replay of one rank's passes in `local`, and one process's in `twin`.

The other modules serve `check` alone. `unfitted` locates an error that no candidate fits, and `apart` says
why the ranks differ from each other. `remedies` words what mends a mistake, after asking `conduct` what the
script does already.
"""

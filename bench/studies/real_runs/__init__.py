"""These modules set `predict` beside step times that other people measured on real GPU clusters.

- `published` fits `predict`'s constants on runs from benchmark pages, and measures their error.
- `pollux` tests predictions from measured steps, on traces that are too large to keep here.
"""

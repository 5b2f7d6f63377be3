"""The one way from a study's folder to results/ and the docs, for studies, benchmarks and the kit alike.

- `results` runs the studies, and `archives` packs each one's records as results/MACHINE/NAME/records.tar.xz.
- `tables` analyses every archive again, and writes the pages, tables and plots beside it.
- `quotes` and `headlines` copy figures from those outcomes into the README and docs/.
- `layers` writes the table of known models that `predict` ships.
"""

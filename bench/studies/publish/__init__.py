"""This is the one way from a study's folder to results/ and the docs, also for benchmarks and the kit.

`results` runs the studies, and packs each one's records as results/MACHINE/NAME/records.tar.xz. `tables`
analyses every archive again and writes the pages beside it, and `quotes` copies figures into the docs.
"""

"""The one compact table for a paper, which `report` writes as table.tex, table.md and table.csv.

rows     the rows with all that they could show, and what the caption says of their figures
choice   which columns are shown: those that the user picks, and those that keep the table honest
"""

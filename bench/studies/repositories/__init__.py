"""This study keeps `check`'s score on the training scripts of public repositories.

- `case` has the types, and `cases` lists all cases. conf/experiment/repositories.yaml says which ones run.
- `vision` and `language` describe the scripts, and the modules named after them make their tiny data.
- `clones` finds a repository's code and copies it, `running` checks one case, and `scoring` makes the tables.

The study neither fetches nor builds anybody's code, and Lockstep contains none of it.
"""

"""The scripts that train vision models, with their true answers and the mistakes that are planted in them."""

from bench.studies.repositories.case import Case

CASES: list[Case] = []

"""The scripts that train language models, with their true answers and planted mistakes."""

from bench.studies.repositories.case import Case

CASES: list[Case] = []

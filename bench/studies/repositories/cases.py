"""All cases, by name. To add some, write a module with a list `CASES`, and add that here."""

from bench.errors import not_one_of
from bench.studies.repositories import held_out, language, vision
from bench.studies.repositories.case import ScriptCase

CASES = {case.name: case for case in (*vision.CASES, *language.CASES, *held_out.CASES)}


def find_case(name: str) -> ScriptCase:
    if name not in CASES:
        raise not_one_of("case", name, CASES)
    return CASES[name]

"""Rules for the source that neither ruff nor import-linter can hold."""

import ast
from collections import Counter

from support import ROOT

PRIVATE = ROOT / "bench/probe/private"
NODES = {path: list(ast.walk(ast.parse(path.read_text()))) for path in ROOT.glob("bench/**/*.py")}
OF_OTHER_LIBRARIES = {
    *(
        "_asdict",
        "_exit",
        "_fields",
        "_getframe",
        "_inst",
        "_lru_cache_wrapper",
        "_make",
        "_replace",
    ),  # Python
    "_rand",  # NumPy
    "_handles",  # BytePS
    *("_hp_mapping", "_index_in_param_group", "_needs_cpu_staging"),  # DeepSpeed
}


def names_in(node):
    """Return the attributes that a node reads off another object, and the names that it imports."""
    match node:
        case ast.Attribute(ast.Name("self" | "cls")) | ast.Attribute(ast.Call(ast.Name("super"))):
            return []
        case ast.Attribute():
            return [node.attr]
        case ast.alias():
            return node.name.split(".")
        case ast.ImportFrom():
            return node.module.split(".")
    return []


def test_torchs_private_names_stand_in_one_place():
    found = set()
    for path, nodes in NODES.items():
        if not path.is_relative_to(PRIVATE):
            its_own = {n.attr for n in nodes if isinstance(n, ast.Attribute) and not names_in(n)}
            used = {name for node in nodes for name in names_in(node)} - its_own - OF_OTHER_LIBRARIES
            found |= {(path.name, name) for name in used if name[0] == "_" and name[:2] != "__"}
    assert not found


def test_no_two_classes_share_a_name():
    names = Counter(n.name for nodes in NODES.values() for n in nodes if isinstance(n, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []

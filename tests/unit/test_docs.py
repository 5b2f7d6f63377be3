"""The docs name all that is public, and their links lead somewhere."""

import dataclasses
import re

import pytest
from support import ROOT

from bench.config.check import CheckConfig
from bench.config.hydra_config import group_options
from bench.config.schema import GROUPS, Config, keys
from bench.harness.faults.catalogue import FAULTS
from bench.parallel.byteps.source import PATCHES
from bench.records import Basis, Cause, Record, ScriptCheck, StepRow


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("interface", [name for name, _, _ in keys(Config())]),
        ("interface", [option for group in GROUPS for option in group_options(group)]),
        (
            "records",
            [field.name for kind in (Record, Basis, ScriptCheck) for field in dataclasses.fields(kind)],
        ),
        ("records", StepRow._fields),
        ("verdicts", [*FAULTS, *Cause]),
        ("checking", [name for name, _, _ in keys(CheckConfig())]),
        ("byteps", [patch.stem for patch in PATCHES]),
    ],
)
def test_a_page_names_everything_of_its_kind(page, names):
    text = (ROOT / f"docs/{page}.md").read_text()
    assert [name for name in names if f"`{name}`" not in text] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), flags=re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize("page", ["architecture", "development"])
def test_the_developers_pages_name_real_files_and_classes(page):
    text = (ROOT / f"docs/{page}.md").read_text()
    paths = re.findall(r"`([a-z_]+/[\w/.]*)`", text)
    homes = [ROOT, ROOT / "bench", ROOT / "tests"]
    assert paths
    assert [path for path in paths if not any((home / path).exists() for home in homes)] == []
    code = "".join(path.read_text() for home in homes[1:] for path in home.rglob("*.py"))
    classes = set(re.findall(r"`([A-Z][a-z]\w+)`", text))
    assert classes <= set(re.findall(r"^class (\w+)", code, re.M))

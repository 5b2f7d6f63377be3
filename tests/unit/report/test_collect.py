"""Records that are damaged, edited, copied or packed."""

import json
import tarfile

from reporting import a_check, different, save
from support import ROOT

import bench


def test_damage_is_named_and_an_editors_changes_do_not_matter(launches, report, tmp_path):
    for name in ("run.json", "steps.csv"):
        for encoding in ("utf-8-sig", "utf-16"):
            path = launches("in", [10]) / name
            path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    damages = [
        lambda text: text[:100],
        lambda text: "",
        lambda text: "[]",
        lambda text: text.replace('"step_seconds": 6.4', '"step_seconds": "fast"'),
        lambda text: text.replace('"crowded"', '"x"'),
        lambda text: text.replace('"label": null', '"label": 5'),
        lambda text: text.replace('"gpus": []', '"gpus": 3'),
        lambda text: text.replace('"world_size": 2', '"world_size": 0'),
        lambda text: text.replace('"p50": ', '"p50": "x", "was": '),
        lambda text: text.replace('"memory_bytes": ', '"memory_bytes": Infinity, "was": '),
        lambda text: text.replace('"seed"', '"seeds"'),
        lambda text: text.replace('"format_version": 1', '"format_version": 99'),
    ]
    for damage in damages:
        path = launches("in", [10]) / "run.json"
        path.write_text(damage(path.read_text()))
    path = launches("in", [10]) / "run.json"
    path.write_text(path.read_text().replace("{", '{"added later": 1, ', 1))
    path = launches("in", [10]) / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()), sort_keys=True).replace(".0,", ","))
    tables = report(plots=True)
    assert [row["launches"] for row in tables["runs"]] == [6]
    assert [row["folder"] for row in tables["unreadable"]] == [
        f"in/{n}" for n in sorted(range(4, 16), key=str)
    ]
    assert "newer Lockstep. Upgrade" in {row["folder"]: row["why"] for row in tables["unreadable"]}["in/15"]
    assert str(tmp_path) not in (tmp_path / "report/index.html").read_text()


def test_checks_are_read_beside_runs_and_from_archives_and_a_copy_counts_once(tmp_path, report, capsys):
    save(tmp_path / "in", good=a_check(config={"label": "mine"}))
    save(tmp_path / "packed", bad=different(), copy=a_check(config={"label": "mine"}))
    (tmp_path / "in/published").mkdir()
    with tarfile.open(tmp_path / "in/published/records.tar.xz", "w:xz") as archive:
        archive.add(tmp_path / "packed", ".")
    alone = bench.load(tmp_path / "in")
    assert (len(alone.runs), len(alone.steps), alone.exit_status) == (0, 0, 3)
    assert alone.checks["verdict"].to_dict() == {"in/good": "equivalent", "in/published/bad": "different"}
    assert alone.checks.loc["in/published/bad", ["cause", "step"]].tolist() == ["gradient_scale", 1]

    (tmp_path / "in/runs").symlink_to(released := ROOT / "tests/fixtures/records/1a064ee")
    runs, mixed = bench.load(released), bench.load(tmp_path / "in")
    assert (len(runs.checks), len(mixed.checks), len(mixed.runs)) == (0, 2, len(runs.runs))
    assert {"checks", "runs", "machines"} <= set(report())
    assert f"{len(runs.runs)} runs and 2 checks, and 1 copies" in capsys.readouterr().out

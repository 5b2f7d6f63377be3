"""A report's tables of runs."""

import json
import shutil


def test_rows_are_ranked_only_against_the_same_workload_and_never_when_different(
    launches, report, stored, tmp_path
):
    launches("in", [100, 110, 120])
    launches("in", [115, 130, 140], backend="bucketed")
    launches("in", [50, 60, 70], backend="allreduce")
    launches("in", [900, 900, 900], of="wrong")
    launches("in", [1, 2, 3], cpu="another")
    launches("in", [5], memory_bytes=2**40)
    launches("in", [7], of="seed")
    launches("in", [40, 100, 100], of="serial")
    shutil.copytree(stored / "failed", tmp_path / "in/failed")
    tables = report(plots=True)
    assert {row["samples/s"]: (row["launches"], row["place"]) for row in tables["runs"]} == {
        110: (3, "1 of 3"),
        130: (3, "1 of 3"),
        60: (3, "3 of 3"),
        900: (3, "none: different"),
        2: (3, "1 of 1"),
        5: (1, "none: under 3 launches"),
        7: (1, "none: under 3 launches"),
        100: (3, "none: the reference"),
    }
    assert [row["cause"] for row in tables["findings"]] == ["gradient_scale"]
    assert [row["what happened"][:8] for row in tables["failed"]] == ["diverged"]
    assert [row["cpu"] for row in tables["machines"]].count("another") == 1
    # The median of the rounds' ratios to twice the serial speed.
    efficiencies = {"ddp": 120 / 200, "bucketed": 140 / 200, "allreduce": 70 / 200}
    assert {
        row["backend"]: row["efficiency"] for row in tables["scaling"] if row["efficiency"]
    } == efficiencies
    for name in ("runs", "findings", "scaling", "split", "failed"):
        assert all({"verdict", "launches", "origin", "command"} <= set(row) for row in tables[name])


def test_rows_show_what_sets_them_apart_and_a_custom_model_goes_by_its_factory(launches, report, tmp_path):
    for seed, factory in ((1, "a:small"), (2, "a:small"), (2, "code/b.py:large")):
        path = launches("in", [seed]) / "run.json"
        fields = json.loads(path.read_text())
        fields["config"]["seed"] = seed
        fields["config"]["model"] |= {"name": "custom", "factory": factory}
        path.write_text(json.dumps(fields))
    assert [(row["model"], row["settings"]) for row in report()["runs"]] == [
        ("custom", "model.factory=a:small seed=1"),
        ("custom", "model.factory=a:small seed=2"),
        ("custom", "model.factory=code/b.py:large seed=2"),
    ]
    assert "a:small on mnist_sample and b.py:large on" in (tmp_path / "report/index.html").read_text()


def test_a_config_that_goes_wrong_now_and_then_has_no_place_and_a_copy_is_no_launch(
    launches, report, tmp_path
):
    launches("in", [100, 110, 120])
    path = launches("in", [130]) / "run.json"
    path.write_text(path.read_text().replace('"identical"', '"different"'))
    original = launches("in", [50], backend="allreduce")
    for name in ("backup", "older"):
        shutil.copytree(original, tmp_path / "in" / name)
    assert [(row["samples/s"], row["launches"], row["place"]) for row in report()["runs"]] == [
        (110, 3, "none: 1 other launch went wrong"),
        (130, 1, "none: different"),
        (50, 1, "none: under 3 launches"),
    ]


def test_identical_runs_with_other_weights_get_a_table_of_their_own(launches, report):
    launches("in", [100])
    path = launches("in", [100], backend="allreduce") / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"weights_sha256": "0" * 64}))
    assert [row["backend"] for row in report()["conflicts"]] == ["ddp", "allreduce"]


def test_a_clusters_gpus_are_set_against_one_of_their_kind_and_get_their_own_command(launches, report):
    launches("in", [100], of="serial", gpus=["A100"])
    launches("in", [999], of="serial", gpus=["H100"])
    for speed, algorithm in ((150, "Ring"), (180, "Tree")):
        launches(
            "in", [speed], gpus=["A100"] * 2, launcher="slurm", cores=64, settings={"NCCL_ALGO": algorithm}
        )
    assert [(row["efficiency"], row["command"].partition(" -m ")[0]) for row in report()["scaling"]] == [
        (0.75, "NCCL_ALGO=Ring srun -N2 -n2 python"),
        (0.9, "NCCL_ALGO=Tree srun -N2 -n2 python"),
    ]


def test_markdown_says_what_all_rows_share(launches, report, tmp_path):
    path = launches("in", [100]) / "run.json"
    fields = json.loads(path.read_text())
    fields["config"]["seed"] = 77
    path.write_text(json.dumps(fields))
    report()
    heading, *_, last = (tmp_path / "report/runs.md").read_text().splitlines()
    assert "| workload | rank by speed |" in heading
    assert last.startswith("All convnet runs have ")
    assert "seed=77" in last.split()

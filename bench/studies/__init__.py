"""Every published study and benchmark. Nothing imports this package but `bench.cli`.

`python -m bench experiment=NAME` works through the lines of conf/experiment/NAME.yaml, and ends in an
`Outcome`: tables, claims and notes.

- `registry` lists them all. The modules beside it analyse the runs of a study or a few.
- `benchmarks/` times Lockstep itself, and `real_runs/` sets `predict` beside other people's measurements.
- `kit/` runs the GPU checks on a machine without a network.
- `archives` packs a study's records, and `publish/` builds results/ and every quoted figure from those.
"""

from pathlib import Path

from bench.errors import BadInput


def checkout() -> Path:
    """Return the root of the clone that this code runs from. An installed wheel has none."""
    root = Path(__file__).parents[2]
    if not ((root / "Makefile").is_file() and (root / "conf").is_dir()):
        raise BadInput(
            "This needs files of Lockstep's repository, such as results/, which an installed package lacks. "
            "Clone the repository, and run it there."
        )
    return root

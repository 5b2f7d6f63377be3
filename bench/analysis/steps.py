"""What a run's timed steps say: how a step splits, and whether the speed shifted on the way."""

import numpy as np
import pandas as pd

from bench.records import PHASES, Shift

LEAST_SHIFT = 1.3
LEAST_STEPS_EACH_SIDE = 5


def percentiles(timed: pd.DataFrame) -> dict[str, dict[str, float]]:
    columns = {"step": "seconds"} | {phase: phase for phase in PHASES}
    return {
        name: {f"p{share}": float(timed[column].quantile(share / 100)) for share in (50, 90, 99)}
        for name, column in columns.items()
    }


def find_shift(timed: pd.DataFrame) -> Shift | None:
    """The step that best parts the run in two, if the parts' times are far apart and hardly overlap."""
    count, margin = len(timed), LEAST_STEPS_EACH_SIDE
    if count < 2 * margin:
        return None
    # A running median, so that a single slow step cannot pull the split towards itself.
    smooth = np.log(timed["seconds"].rolling(3, center=True).median().fillna(timed["seconds"]).to_numpy())
    sizes = np.arange(margin, count - margin + 1)
    contrast = np.cumsum(smooth - smooth.mean())[sizes - 1] ** 2 / (sizes * (count - sizes))
    split = int(sizes[contrast.argmax()])
    before, after = timed.iloc[:split], timed.iloc[split:]
    fast, slow = sorted((before, after), key=lambda part: part["seconds"].median())
    is_far = slow["seconds"].median() >= LEAST_SHIFT * fast["seconds"].median()
    if not is_far or slow["seconds"].quantile(0.2) <= fast["seconds"].quantile(0.8):
        return None

    def parts(steps: pd.DataFrame) -> pd.Series:
        behind = (
            steps[[phase for phase in PHASES if phase != "exchange"]].sum(axis=1) - steps["least_compute"]
        )
        return pd.DataFrame(
            {"network": steps["exchange"], "compute": steps["least_compute"], "rank": behind}
        ).median()

    cause = str((parts(slow) - parts(fast)).idxmax())
    rank = int(slow["slowest_rank"].mode()[0]) if cause == "rank" else None
    seconds = (float(part["seconds"].median()) for part in (before, after))
    return Shift(int(after["step"].iloc[0]), cause, rank, *seconds)

import re

import pandas as pd

from bench.studies.faults import Deviation
from bench.studies.publish import headlines


def test_a_mistake_counts_as_named_only_with_its_expected_cause_in_every_run():
    found = {
        "sum_not_mean": ["gradient_scale", "gradient_scale"],
        "divide_twice": ["gradient_scale", "unexplained"],
        "dropped_rank": ["not_reduced"],
        "skip_reduce": [None],
        "none": [None],
        "double_reduce": [None],
    }
    table = pd.DataFrame(
        {"fault": fault, "cause": cause, "curve at 10%": Deviation(None)}
        for fault, causes in found.items()
        for cause in causes
    )
    line = headlines.on_faults(table, table.drop_duplicates("fault"))
    assert re.findall(r"\d+", line) == ["1", "4", "6", "10", "4"]

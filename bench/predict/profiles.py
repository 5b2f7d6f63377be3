"""The profile that a prediction starts from: a recorded run's, or a known model's at a stated speed."""

import json
from pathlib import Path

from bench import records
from bench.errors import BadInput, not_one_of
from bench.predict.step_time import Profile
from bench.records.timeline import Layer, Timeline

# Made by benchmarks/layers.py.
KNOWN_MODELS = Path(__file__).parent / "layers.json"


def known_profile(model: str, megabytes: float | None, batch_size: int, samples_per_second: float) -> Profile:
    """Each layer's time is in proportion to its multiplications, and a third of it is the forward pass."""
    if model == "payload":
        elements = max(1, round(1e6 * (megabytes or 16) / 4))
        return Profile(Timeline.even(elements, batch_size).at(samples_per_second))
    if model not in (known := json.loads(KNOWN_MODELS.read_bytes())):
        unknown = not_one_of("model", model, [*known, "payload"])
        raise BadInput(f"{unknown} For any other, give a run's folder.")
    tensors = known[model]["layers"]
    layers = (
        Layer(str(n), tuple(shape), cost, 2 * cost, len(tensors) - 1 - n)
        for n, (cost, *shape) in enumerate(tensors)
    )
    return Profile(Timeline(batch_size, tuple(layers), known[model]["buffer_bytes"]).at(samples_per_second))


def recorded_profile(folder: Path, record: records.Record) -> Profile:
    try:
        timeline = Timeline.from_json(json.loads((folder / records.TIMELINE).read_bytes()))
        update = record.phases["optimizer"]["p50"]
    except records.READ_ERRORS as error:
        raise BadInput(
            f"{folder} has no whole {records.TIMELINE}. Record a run that ends, with a fixed batch and timed "
            "steps, such as: python -m bench backend=serial nodes=1 steps=20"
        ) from error
    return Profile(timeline, 8 if record.config["dtype"] == "float64" else 4, update)

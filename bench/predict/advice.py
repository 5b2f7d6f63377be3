"""The advice of `predict`: which backend, with what settings, and up to how many nodes."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from bench.predict.predictor import Prediction, Predictor
from bench.predict.settings import PredictConfig
from bench.predict.step_time import Cluster, Strategy


def advise(
    settings: PredictConfig, predictor: Predictor, clusters: Sequence[Cluster], accumulate: int
) -> list[str]:
    one_node = predictor.tuned(replace(clusters[0], nodes=1), Strategy("ddp", accumulate=accumulate))

    def last_to_pay(predictions: Sequence[Prediction]) -> Prediction | None:
        least = settings.pays * one_node.efficiency
        return next((p for p in reversed(predictions) if p.efficiency >= least), None)

    bests = {cluster.nodes: predictor.best(cluster, accumulate) for cluster in clusters}
    furthest = last_to_pay(list(bests.values()))
    chosen = bests[settings.nodes] if settings.nodes else furthest or bests[2]
    # How far the advised backend goes, since another's reach is no reason to buy nodes for this one.
    last = last_to_pay([predictor.resized(chosen, nodes) for nodes in bests])
    if last and not settings.nodes:
        chosen = last
    name, bar = _name(chosen), f"pays={settings.pays:g} of one node's efficiency"
    if not last:
        reach = (
            f"a second node does not pay: it keeps less than {bar} {_label(predictor.resized(chosen, 2))}."
        )
    elif (nodes := last.cluster.nodes) == max(bests):
        reach = f"more nodes still pay at {nodes:,}: they keep {bar} {_label(last)}."
    else:
        twice = predictor.resized(chosen, 2 * nodes)
        reach = (
            f"more nodes stop paying after {nodes:,}, the most in the table that keep {bar}. Twice as many "
            f"would give {twice.samples_per_second / last.samples_per_second:.2f} times the samples "
            f"{_label(twice)}."
        )
    if furthest and furthest.cluster.nodes > (last.cluster.nodes if last else 1):
        reach += f" For {furthest.cluster.nodes:,} nodes to pay, change to {_name(furthest)}."
    lines = [f"Best on {chosen.cluster.nodes} nodes: {_describe(chosen)}", f"With {name}, {reach}"]
    goal = f"{settings.target:.0%} on {chosen.cluster.nodes} nodes"
    if (enough := predictor.accumulating_to(settings.target, chosen.cluster, accumulate)) is None:
        lines.append(f"No accumulation within reason reaches {goal}. The exchange is too slow.")
    elif enough.strategy.accumulate > accumulate:
        batch = round(enough.samples_per_second * enough.seconds)
        lines.append(f"For {goal}, if a global batch of {batch:,} still trains well: {_describe(enough)}")
    return lines


def _name(prediction: Prediction) -> str:
    strategy = prediction.strategy
    share = Fraction(strategy.server_hosts, prediction.cluster.nodes)
    return f"backend={strategy.backend}" + (f" and extra server hosts ({share} a node)" if share else "")


def _label(prediction: Prediction) -> str:
    return "(predicted)" if prediction.is_validated else "(predicted, extrapolated)"


def _describe(prediction: Prediction) -> str:
    strategy = prediction.strategy
    keys = [f"backend={strategy.backend}"]
    if strategy.bucket_mb:
        keys.append(f"backend.bucket_mb={strategy.bucket_mb:g}")
    if strategy.backend == "byteps":
        keys.append(f"backend.colocate=true servers={prediction.cluster.nodes + strategy.server_hosts}")
    keys.append(f"accumulate={strategy.accumulate}")
    return (
        f"{' '.join(keys)}, with {strategy.server_hosts or 'no'} extra server hosts. "
        f"{1000 * prediction.seconds:,.1f} ms a step, {prediction.samples_per_second:,.0f} samples/s, "
        f"efficiency {prediction.efficiency:.0%} {_label(prediction)}."
    )

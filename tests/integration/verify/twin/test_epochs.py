"""`check` judges a script's data although the epoch outlasts the steps, or says what it cannot know."""

import pytest
from support import ROOT

from bench.verify.twin.checklist import EPOCH, FREQUENCIES, ORDER

BILLION = 10**9


def rarely(*cases):
    return [pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases]


@pytest.fixture
def check_loop(check):
    """Checks one of the loops in tests/fixtures/epoch_loops.py, and joins the lines that are printed."""

    def check_loop(arguments):
        script = (ROOT / "tests/fixtures/epoch_loops.py").read_text()
        status, record, printed = check(f"steps=4 -- train.py {arguments}", script)
        return status, record, " ".join(printed.split())

    return check_loop


@pytest.mark.parametrize(
    ("name", "cause", "figures"),
    [
        ("evaluated", "order_repeats", {}),
        ("stream", "samples_dropped", {"dropped": 1000}),
        *rarely(
            ("billion", "samples_dropped", {"dropped": BILLION / 2}),
            ("overlapping_billion", "duplicate_samples", {"repeats": pytest.approx(BILLION / 4, rel=1e-3)}),
            ("shuffled_millions", "duplicate_samples", None),
            ("augmented_stream", "samples_dropped", {"dropped": 1000}),
            ("endless_stream", "samples_dropped", None),
            ("cycled_stream", "samples_dropped", {"dropped": 1000}),
            ("shuffled_stream", "duplicate_samples", {"repeats": pytest.approx(500, rel=0.1)}),
            ("datasets_of_their_own", "duplicate_samples", {"repeats": pytest.approx(500, rel=0.1)}),
            ("two_loaders", "duplicate_samples", {"repeats": pytest.approx(250, rel=0.1)}),
            ("weighted", "sampling_differs", {}),
            ("stream_without_set_epoch", "order_repeats", {}),
            ("rebuilt", "order_repeats", {}),
            ("constant_epoch", "order_repeats", {}),
            ("unshuffled_on_ranks", "order_repeats", {}),
        ),
    ],
)
def test_a_mistake_beyond_the_steps_is_found(check_loop, name, cause, figures):
    status, record, _ = check_loop(f"{name} --bug")
    assert (status, record.finding and record.finding.cause, record.script.provisos) == (3, cause, [])
    assert figures is None or record.finding.figures == figures


@pytest.mark.parametrize(
    ("name", "checked"),
    [
        *rarely(
            ("shuffled_stream", {EPOCH, ORDER}),
            ("evaluated", {EPOCH, ORDER}),
            ("rebuilt", {EPOCH, ORDER}),
            ("billion", {EPOCH}),
            ("datasets_of_their_own", {EPOCH}),
            ("two_loaders", {EPOCH}),
            ("tested_now_and_then", {EPOCH}),
            ("stream_in_parts", {EPOCH}),
            ("weighted", {FREQUENCIES}),
        ),
    ],
)
def test_a_correct_script_earns_its_verdict(check_loop, name, checked):
    status, record, _ = check_loop(name)
    assert (status, record.verdict, record.script.provisos) == (0, "equivalent", [])
    assert {EPOCH, FREQUENCIES, ORDER}.intersection(record.script.checked) == checked


@pytest.mark.parametrize(
    ("name", "proviso"),
    [
        ("seed_from_steps", "the order of its second epoch is unknown, since the script computes"),
        *rarely(
            ("counts_its_batches", "the order of its second epoch is unknown, since the script failed"),
            ("endless_stream", "its coverage of the data is unknown, since no end"),
            ("cycled_stream", "its coverage of the data is unknown, since no end"),
            ("stream_that_runs_dry", "its coverage of the data is unknown, since no end"),
            (
                "augmented_stream",
                "its coverage of the data is unknown, since the ranks' loaders give as many",
            ),
            ("no_loader", "its coverage of the data is unknown, since no DataLoader"),
            ("uneven_stream", "it may hang at the end of its epoch, in which the ranks have 300 and 200"),
            ("leaves_an_endless_stream", "its coverage of the data is unknown, since no end"),
            ("picks_its_batches", "its coverage of the data is unknown, since its loop takes more"),
            ("cycled", "the order of its second epoch is unknown, since the script trains on"),
            ("epoch_from_steps", "the order of its second epoch is unknown, since set_epoch"),
            ("attribute_from_steps", "the order of its second epoch is unknown, since the script computes"),
            ("stalls_between_epochs", "the order of its second epoch is unknown, since it had not begun"),
        ),
    ],
)
def test_what_cannot_be_known_stands_in_the_verdicts_own_line(check_loop, name, proviso):
    status, record, printed = check_loop(name)
    assert (status, record.status, len(record.script.provisos)) == (0, "ok", 1)
    assert f"verdict equivalent to one process, but {proviso}" in printed


LIGHTNING = """
import lightning, torch
from torch.utils.data import DataLoader

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(6, 1)

    def training_step(self, x):
        return self.layer(x).square().mean()

    def validation_step(self, x):
        self.log("loss", self.layer(x).square().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

lightning.seed_everything(0)
rows = torch.randn(2000, 6)
trainer = lightning.Trainer(max_epochs=2, callbacks=lightning.pytorch.callbacks.EarlyStopping("loss"))
trainer.fit(Model(), DataLoader(rows, 8, shuffle=True), DataLoader(rows[:64], 8))
"""


@pytest.mark.exhaustive
def test_lightning_validates_when_its_epoch_is_cut_short(check):
    status, record, printed = check("steps=3 -- train.py", LIGHTNING)
    script = record.script
    assert (status, script.provisos, ORDER in script.checked) == (0, [], True), printed

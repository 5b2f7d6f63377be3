"""Any split of a step makes the update of one large batch, or a note says why it does not."""

import json

import pytest
import text
import torch
from support import DEEPSPEED, first_of, killed_at, run_command

from bench import records
from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.prepare import prepare
from bench.system.devices import Cpu
from bench.system.processes import in_child

DATA = "dataset=custom dataset.factory=text:Lines shuffle=false global_batch=12 lr=0.5"
TAGGER = f"{DATA} model=custom model.factory=text:tagger batch_size=2"
GPT2 = f"{DATA} model=custom model.factory=text:gpt2 dataset.args.keyed=true"


def loss(name):
    return f"loss=custom loss.factory=text:{name}"


def one_large_batch(build, criterion, **data):
    """The weights and the losses of two plain steps."""
    lines = text.Lines(**data)
    torch.manual_seed(1234)
    model, losses = build(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    for first in (0, 12):
        batch = lines.collate_fn(lines.lines[first : first + 12])
        value = criterion(model(batch[0]), batch[1]) if criterion else model(**batch).loss
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
        losses.append(value.item())
    return flat(model.state_dict()), losses


def flat(state):
    return torch.cat([tensor.flatten() for tensor in state.values()]).tolist()


@pytest.mark.parametrize(
    ("line", "build", "criterion", "data"),
    first_of(
        [
            (f"{TAGGER} nodes=4 backend=fsdp", text.tagger, text.by_hand(), {}),
            # No line is padded, yet their lengths differ.
            (f"{GPT2} batch_size=1 nodes=3", text.gpt2, None, {"keyed": True}),
            # Some micro-batches have no target at all.
            (f"{TAGGER} {loss('by_hand')} dataset.args.prompt=9", text.tagger, text.by_hand(), {"prompt": 9}),
            # That is a mean over the samples after all.
            (f"{TAGGER} {loss('by_line')} backend=serial", text.tagger, text.by_line(), {}),
            (f"{GPT2} batch_size=4 backend={DEEPSPEED[2]}", text.gpt2, None, {"keyed": True}),
            (f"{TAGGER} reduction=exact nodes=5 loader_workers=1", text.tagger, text.by_hand(), {}),
            (
                f"{TAGGER} loss.ignore_index=0 dataset.args.ignored=0",
                text.tagger,
                text.by_hand(0),
                {"ignored": 0},
            ),
        ],
        4,
    ),
)
def test_any_split_makes_the_update_of_one_large_batch(train, line, build, criterion, data):
    run = train(f"{line} epochs=1 save_model=true")
    weights, losses = in_child(lambda: one_large_batch(build, criterion, **data))
    assert run.record.agrees
    assert flat(torch.load(run.folder / "model.pt")) == pytest.approx(weights, abs=1e-6)
    assert run.steps["loss"].tolist() == pytest.approx(losses, rel=1e-6)
    assert (run.record.whole_batch.reason, run.record.whole_batch.error) == (None, pytest.approx(0, abs=1e-5))


@pytest.mark.parametrize("backend", first_of(["ddp", "serial", "fsdp"]))
def test_weighing_padded_text_by_its_samples_is_a_fault(train, backend):
    finding = train(f"{TAGGER} backend={backend} steps=1 fault=weigh_by_samples").record.finding
    lengths = list(map(len, text.Lines().lines[:12]))
    assert (finding.cause, finding.step) == ("unequal_weighting", 0)
    assert finding.figures == {"targets": sum(lengths[0::4] + lengths[1::4]), "step_targets": sum(lengths)}


@pytest.mark.parametrize(
    ("line", "error", "words"),
    [
        (f"{TAGGER} {loss('summed')}", 5 / 6, "the loss is a sum"),  # the mean of six parts, for their sum
        (f"{TAGGER} loss.weighting=samples", None, "Use loss.weighting=targets"),
        (f"{TAGGER} {loss('contrastive')}", None, "contrastive"),
        (f"{TAGGER} {loss('by_line')} loss.weighting=targets", None, "Use loss.weighting=samples"),
        (f"{TAGGER} dataset.factory=text:Masked loss.weighting=samples", None, "Use loss.weighting=targets"),
        ("model=custom model.factory=theirs:Balanced batch_size=4", None, "a layer that mixes samples"),
        ("model=branchnet batch_size=4", None, "batch norm takes its statistics from each micro-batch."),
    ],
)
def test_a_note_says_how_far_a_split_is_from_one_batch_and_why(train, line, error, words):
    record = train(f"{line} steps=1 backend=serial").record
    (note,) = record.notes
    assert record.verdict == "identical"
    assert words in note
    assert f"{100 * record.whole_batch.error:.3g}% away" in note
    assert record.whole_batch.error == pytest.approx(error) if error else record.whole_batch.error > 0.01


def test_dropout_and_augmentation_do_not_part_a_split_from_one_batch(train):
    record = train("steps=1 backend=serial augment=crop_flip nodes=3").record
    assert (record.notes, record.whole_batch.samples) == ([], 96)
    assert record.whole_batch.error < 1e-5


@pytest.mark.parametrize("batch_size", [1, 2, 64])
@pytest.mark.parametrize(
    ("name", "by_targets"),
    [("by_hand", True), ("by_line", False), ("by_line loss.args.least=1", False), ("summed", False)],
)
def test_the_kind_of_mean_is_found_at_any_batch_size(batch_size, name, by_targets):
    line = f"{TAGGER} {loss(name)} dataset.args.count=128 global_batch=128 batch_size={batch_size}"
    assert bool(prepare(compose(line.split())).workload.objective.targets) == by_targets


def test_a_batch_that_would_not_fit_is_not_tried(train, monkeypatch):
    monkeypatch.setattr(Cpu, "free_memory", lambda _: 10**6)
    (note,) = train("steps=1 backend=serial seed=77").record.notes
    assert note.endswith("one pass over all its 64 samples: it would not fit in memory.")


@pytest.mark.parametrize(
    "line",
    first_of([TAGGER, "loss=custom loss.factory=torch.nn:CrossEntropyLoss loss.args.ignore_index=3"], 2),
)
def test_a_run_from_before_the_key_resumes_weighed_by_samples(train, line):
    kill = killed_at(3)
    line = f"{line} steps=5 loss.weighting=samples"
    folder = train(f"{line} checkpoint_every=2", inject=kill).folder
    stored = json.loads((folder / "run.json").read_text())
    del stored["config"]["loss"]["weighting"], stored["config"]["loss"]["ignore_index"]
    (folder / "run.json").write_text(json.dumps(stored))
    assert run_command(f"resume={folder}", cwd=folder)[0] == 0
    assert records.read_record(folder).weights_sha256 == train(line).record.weights_sha256


def test_targets_cannot_be_counted_without_labels():
    line = "model=custom model.factory=theirs:Awkward dataset=custom dataset.factory=theirs:Noisy"
    with pytest.raises(BadInput, match="needs whole-number labels"):
        prepare(compose([*line.split(), "loss.weighting=targets"]))

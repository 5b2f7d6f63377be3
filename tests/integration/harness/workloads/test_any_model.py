"""What trains in a plain loop gets that loop's weights and a true verdict, or is refused with the reason."""

import functools
import os
import random

import features
import pytest
import torch
from any_model import EVEN, IDLE, UNEVEN, model, plain_weights, work
from support import LOSSLESS, first_of, killed_at, matrix

from bench.config.hydra_config import compose
from bench.errors import BadInput
from bench.launch.prepare import prepare
from bench.launch.run import execute

BACKENDS = ["serial", *LOSSLESS]


def composed(seed):
    """A sixth of the features, such that six seeds in a row have them all."""
    names = list(features.FEATURES)
    random.Random(seed // 6).shuffle(names)
    return names[seed % 6 :: 6]


def outcome(record):
    return record.verdict, record.finding and record.finding.message, record.weights_sha256


# With `make test-all`, LOCKSTEP_TEST_SEEDS=600 searches further.
SEEDS = int(os.environ.get("LOCKSTEP_TEST_SEEDS", 6))


@pytest.mark.parametrize(("turn", "backend"), matrix(range(SEEDS), BACKENDS))
def test_a_composed_model_trains_as_in_a_plain_loop(train, turn, backend):
    seed = turn + SEEDS * ((BACKENDS.index(backend) - turn) % len(BACKENDS))  # the diagonal's are in a row
    names, pick = composed(seed), random.Random(seed)
    steps = EVEN if features.NEED_EVEN_STEPS & set(names) else pick.choice([EVEN, UNEVEN, IDLE])
    steps = (24, 4, 8) if "teacher" in names and pick.random() < 0.5 else steps
    check = pick.choice(["auto", "every_step"])
    record = train(f"{model(*names)} {work(steps)} backend={backend} check={check}").record
    expected = plain_weights(functools.partial(features.build, names), steps)
    assert outcome(record) == ("identical", None, expected), (names, steps)


@pytest.mark.parametrize("seed", first_of(range(SEEDS), 2))
def test_a_composed_model_is_one_model_under_exact_reduction(train, seed):
    names = [name for name in composed(1002 + seed) if name not in features.NEED_EVEN_STEPS]
    layouts = ["backend=serial nodes=2", f"backend={LOSSLESS[seed % 4]} nodes={3 + seed % 2}"]
    outcomes = {outcome(train(f"{model(*names)} {work(UNEVEN)} reduction=exact {x}").record) for x in layouts}
    assert [found[:2] for found in outcomes] == [("identical", None)], names


@pytest.mark.parametrize("seed", first_of(range(SEEDS), 2))
def test_a_composed_model_resumes_as_if_it_had_not_stopped(train, seed):
    names = composed(2004 + seed)
    steps = EVEN if features.NEED_EVEN_STEPS & set(names) else UNEVEN
    line = f"{model(*names)} {work(steps)} backend={BACKENDS[seed % 5]} dataset.test_samples=0"
    kill = killed_at(6)
    cut = train(f"{line} checkpoint_every=5", inject=kill)
    record = execute(prepare(compose(line.split())), cut.folder, resume=True)
    expected = plain_weights(functools.partial(features.build, names), steps)
    assert (record.resumed[0].step, record.finding) == (5, None)
    assert outcome(record) == ("identical", None, expected)


def test_state_in_an_attribute_of_a_list_is_replayed_and_resumed(train):
    line = f"{model('windowed')} {work(UNEVEN)} dataset.test_samples=0"
    cut = train(f"{line} checkpoint_every=5", inject=killed_at(6))
    record = execute(prepare(compose(line.split())), cut.folder, resume=True)
    assert outcome(record) == ("identical", None, plain_weights(lambda: features.build(["windowed"]), UNEVEN))


@pytest.mark.parametrize(
    ("names", "line"),
    first_of(
        [
            (["stream"], "backend=serial"),
            (["late_hook"], "backend=serial check=every_step"),
            (["late_hook"], "backend=ddp"),
            (["reentrant"], "backend=ddp model.find_unused=false"),
            (["reentrant"], "backend=bucketed"),
            (["reentrant_twice"], "backend=allreduce"),
            (["batch_norm"], "backend=ddp model.args.script=true"),
            (["hidden"], "backend=ddp check=none"),
        ],
        3,
    ),
)
def test_a_model_with_limits_trains_within_them(train, names, line):
    record = train(f"{model(*names)} {work(UNEVEN)} {line}").record
    expected = plain_weights(functools.partial(features.build, names, "script" in line), UNEVEN)
    assert outcome(record) == ("unchecked" if "none" in line else "identical", None, expected)


@pytest.mark.quick
def test_a_factory_that_hands_out_one_model_is_replayed_on_a_copy(train):
    names = ["masked", "tapped", "closure", "counter", "old_weight_norm", "average"]
    record = train(f"{model(*names, factory='built_once')} {work(UNEVEN)}").record
    assert outcome(record) == ("identical", None, plain_weights(lambda: features.build(names), UNEVEN))


@pytest.mark.exhaustive
@pytest.mark.parametrize("line", [model("global"), "loss=custom loss.factory=features:AnnealedLoss"])
def test_state_that_the_replay_shares_is_not_moved_by_it(train, line):
    runs = [train(f"{line} steps=6 {other}").record for other in ("check=none", "", "backend=serial")]
    assert [record.verdict for record in runs] == ["unchecked", "identical", "identical"]
    assert len({record.weights_sha256 for record in runs}) == 1


def test_a_complex_buffer_keeps_its_imaginary_part_in_float64():
    workload = prepare(compose([*model("rotary").split(), "dtype=float64"])).workload
    assert workload.build_model(0)[2].table[1].imag.item() == pytest.approx(0.841471)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (model("hidden"), "another gradient when a pass is repeated.*check=none"),
        (model("cached"), "state in a cache"),
        (model("unseeded"), r"builds another model\.2\.table"),
        (f"{model('stream')} checkpoint_every=2", r"state in model\.2\.scales, which checkpoint_every"),
        (f"{model('stream')} reduction=exact", "which reduction=exact"),
        (model("helpers", factory="built_once"), "cannot be made a second time.*check=none"),
        (model("reentrant"), "not under torch's DDP.*model.find_unused=false"),
        (f"{model('reentrant_twice')} backend=byteps", "2.layers.0.bias.*use_reentrant=False"),
        (f"{model(*['skipping'] * 4)} model.find_unused=false", "model.find_unused=true"),
        (model("unfreezing"), "makes 2.layer.weight trainable"),
    ],
)
def test_what_cannot_be_done_is_refused_before_the_start_with_the_real_reason(line, said):
    with pytest.raises(BadInput, match=said):
        prepare(compose(line.split()))


def test_a_model_that_stops_repeating_is_unchecked(train):
    record = train(f"{model('late_noise')} steps=16 check=every_step").record
    assert (record.verdict, "At step 12 the same samples" in record.notes[0]) == ("unchecked", True)


def test_a_gradient_hook_that_comes_in_mid_run_is_unchecked_and_not_blamed(train):
    record = train(f"{model('late_gradient_hook')} steps=9").record
    assert (record.verdict, "At step 5 the model had added" in record.notes[0]) == ("unchecked", True)


def test_state_that_cannot_be_saved_or_sent_is_never_dropped_in_silence(train):
    line = f"{model('late_stream')} steps=9 reduction=exact dataset.test_samples=0"
    kill = killed_at(6)
    folder = train(f"{line} checkpoint_every=5", inject=kill).folder
    notes = execute(prepare(compose(line.split())), folder, resume=True).notes
    assert sorted(note.partition(". ")[0] for note in notes[:2]) == [
        "model.2.scales could not be saved in the checkpoint",
        "model.2.scales could not be sent to the other ranks",
    ]


def test_a_model_that_trains_only_with_one_floating_point_type_is_cast(train):
    assert train(f"{model('from_numpy')} steps=2").record.verdict == "identical"


def test_a_layer_that_is_unfrozen_later_ends_the_run(tmp_path):
    record = execute(prepare(compose(f"{model('late_unfreezing')} steps=12".split())), tmp_path)
    assert (record.status, "made 2.layer.weight trainable" in record.error) == ("failed", True)


def test_weights_that_a_forward_pass_moves_on_some_ranks_only_are_named(train):
    finding = train(f"{model('teacher')} {work(UNEVEN)}").record.finding
    assert (finding.cause, finding.step, finding.tensor) == ("replicas_differ", 1, "2.teacher.weight")


class LateDouble(torch.nn.Linear):
    def __init__(self):
        super().__init__(784, 10)

    def forward(self, x):
        self.register_buffer("mix", torch.eye(10, dtype=torch.float64))
        return super().forward(x.flatten(1)) @ self.mix


def test_a_model_that_no_cast_mends_is_refused_and_not_tried_for_ever():
    with pytest.raises(BadInput, match="were cast to dtype=float32"):
        prepare(compose(["model=custom", f"model.factory={__name__}:LateDouble"]))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no_broadcast", "replicas_differ"),
        ("unsynced_buffers", "buffers_differ"),
        ("mean_of_means", "unequal_weighting"),
    ],
)
def test_a_mistake_is_still_caught_on_such_a_model(train, fault, cause):
    line = f"{model('closure', 'masked', 'filled_late', 'batch_norm')} {work(UNEVEN)} fault={fault}"
    assert train(line).record.finding.cause == cause

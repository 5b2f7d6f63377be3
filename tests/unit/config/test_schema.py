"""Every key of the release of commit 1a064ee keeps its default, its choices and its range."""

import json

from support import ROOT

from bench.config.fields import flat, to_fields
from bench.config.hydra_config import compose, single
from bench.config.schema import keys
from bench.config.settings import read_keys
from bench.errors import as_typed
from bench.predict.settings import PredictConfig

RELEASED = ROOT / "tests/fixtures/records/1a064ee"


SURFACE = json.loads((RELEASED / "surface.json").read_text())


def assert_accepts(settings, released):
    present = {name: (rules, value) for name, rules, value in keys(settings)}
    for name, old in released.items():
        rules, default = present[name]
        assert default == old["default"], name
        assert not rules.choices or {*old["choices"]} <= {*rules.choices}, name
        assert rules.least is None or rules.least <= old["least"], name
        assert rules.most is None or rules.most >= old["most"], name


def test_every_key_has_its_default_its_choices_and_its_range():
    config = compose()
    assert_accepts(config, SURFACE["keys"])
    assert {group: getattr(config, group).name for group in SURFACE["groups"]} == SURFACE["groups"]
    assert compose([f"{name}={as_typed(old['default'])}" for name, old in SURFACE["keys"].items()]) == config


def test_every_key_of_predict_has_its_default_and_its_range():
    released = SURFACE["predict_keys"]
    typed = [f"{name}={old['default']}" for name, old in released.items() if old["default"] is not None]
    assert_accepts(PredictConfig(), released)
    values, paths = read_keys(PredictConfig, typed, "predict")
    assert (PredictConfig(**values), paths) == (PredictConfig(), [])


def test_every_option_of_a_group_sets_what_it_did():
    for option, released in SURFACE["options"].items():
        values = flat(to_fields(single([option], None).config))
        assert {name: values[name] for name in released} == released, option

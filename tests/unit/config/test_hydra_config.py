"""Configs as Hydra composes them, from typed overrides and the user's own files."""

import pytest

from bench.config.hydra_config import compose, group_options, sweep


@pytest.mark.parametrize("text", ["a, b (c) é", "${oc.env:HOME}", "[bold]x=1", "007", "'a' or 'b'"])
def test_a_label_stays_as_typed(text):
    assert compose([f"label={text}"]).label == text
    assert [variant.config.label for variant in sweep([f"label={text}"])] == [text]


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: f"# A title\n---\n{text}".encode(),
        lambda text: text.partition("\n")[2].encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("cp1252"),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    ],
)
def test_a_users_experiment_file_sets_keys_however_it_was_saved(tmp_path, encode):
    (tmp_path / "experiment").mkdir()
    text = "# @package _global_\ndefaults:\n  - override /backend: allreduce\nnodes: 3\nlr: 1e-2\n"
    text += "label: Zoë\n"
    (tmp_path / "experiment/mine.yaml").write_bytes(encode(text))
    config = compose(["experiment=mine"], tmp_path)
    assert (config.backend.name, config.nodes, config.lr) == ("allreduce", 3, 0.01)
    assert config.label == "Zoë"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.yaml").write_text(text)


@pytest.mark.parametrize("group", ["backend", "model", "dataset", "loss", "optimizer", "scheduler"])
def test_a_file_that_extends_custom_is_called_by_its_own_name(tmp_path, group):
    files = {
        f"{group}/mine": "defaults: [custom]\nfactory: a:b\n",
        f"{group}/larger": "defaults: [mine]\nargs: {size: 2}\n",
        f"{group}/named": "defaults: [custom]\nfactory: a:b\nname: chosen\n",
        "experiment/theirs": f"defaults:\n  - override /{group}: mine\n",
    }
    write(tmp_path, files)
    lines = [f"{group}=mine", f"{group}=larger", f"{group}=named", "experiment=theirs"]
    names = [getattr(compose([line], tmp_path), group).name for line in lines]
    assert names == ["mine", "larger", "chosen", "mine"]
    assert getattr(compose([f"{group}=custom", f"{group}.factory=a:b"]), group).name == "custom"


def test_a_file_that_extends_a_built_in_backend_is_still_that_backend(tmp_path):
    write(tmp_path, {"backend/small": "defaults: [ddp]\nbucket_mb: 1\n"})
    assert compose(["backend=small"], tmp_path).backend.name == "ddp"


def test_a_swept_factory_is_shown_as_typed():
    variants = sweep(["model=custom", "model.factory=m:a,m:b", r"model.args={f:m:c},{f:'x\:y'}"])
    assert variants[0].varied == ("model.factory=m:a", "model.args={f:m:c}")
    assert (variants[3].config.model.factory, variants[3].config.model.args) == ("m:b", {"f": r"x\:y"})


def test_an_options_description_is_read_in_the_encoding_of_its_file(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model/mine.yaml").write_text("# Zoë's model.\ndefaults: [convnet]\n", "utf-16")
    assert group_options("model", tmp_path)["mine"] == "Zoë's model."

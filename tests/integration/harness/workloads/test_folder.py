"""An image folder as people keep them."""

import numpy as np
import psutil
import pytest
from PIL import Image

from bench.config.compose import compose
from bench.errors import BadInput
from bench.harness.workloads import folder
from bench.harness.workloads.datasets import load_data


def load(root, *more):
    config = compose(["dataset=folder", f"data_dir={root}", "dataset.shape=[3,16,16]", *more])
    return load_data(config.dataset, config.data_dir)


def save(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


@pytest.fixture
def photos(tmp_path):
    """Every dark image is the grey 64, and every light one white, however it is stored."""
    root = tmp_path / "my photos"
    save(Image.new("RGB", (40, 30), (64, 64, 64)), root / "dark/a.JPG")
    save(Image.new("L", (5, 90), 64), root / "dark/b.PNG")
    save(Image.fromarray(np.full((20, 20), 64 << 8, np.uint16)), root / "dark/older/c.png")
    save(Image.new("L", (9, 9), 64).convert("P"), root / "dark/d.gif")
    save(Image.new("RGBA", (33, 33), (0, 0, 0, 0)), root / "lïght/a.png")
    save(Image.new("CMYK", (20, 20)), root / "lïght/b.jpeg")
    save(Image.new("1", (20, 20), 1), root / "lïght/really a png.bmp", format="PNG")
    for stray in ("README.txt", "dark/Thumbs.db", "dark/._a.JPG", ".ipynb_checkpoints/a.png", "notes/a.txt"):
        (root / stray).parent.mkdir(exist_ok=True)
        (root / stray).write_text("not an image")
    (root / "dark/up").symlink_to(root)
    return root


def test_every_kind_of_image_is_read_and_every_stray_file_is_not(photos, train):
    data = load(photos)
    assert (data.classes, len(data.test), sorted(data.train.labels)) == (2, 0, [0] * 4 + [1] * 3)
    assert (data.train.pixels == np.array([64, 255])[data.train.labels, None, None, None]).all()
    photos.rename(photos := photos.with_name("photos"))
    (photos / "dark/up").unlink()
    assert train(f"dataset=folder data_dir={photos} batch_size=2 steps=2").record.verdict == "identical"


def test_a_photo_is_turned_as_its_camera_says(tmp_path):
    upright = np.repeat([[0], [255]], 8, 0).repeat(16, 1).astype(np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    save(Image.fromarray(upright), tmp_path / "a/1.png")
    save(Image.fromarray(np.rot90(upright)), tmp_path / "train/1.png", exif=turned)
    assert (load(tmp_path).train.pixels == upright).all()


def test_train_and_val_folders_are_the_two_sets(photos, tmp_path):
    (photos / "dark/up").unlink()
    photos.rename(tmp_path / "Train")
    save(Image.new("L", (8, 8), 255), tmp_path / "val/lïght/1.png")
    assert load(tmp_path).test.labels.tolist() == [1]
    save(Image.new("L", (8, 8)), tmp_path / "val/cat/1.png")
    with pytest.raises(BadInput, match="class cat"):
        load(tmp_path)


def test_unreadable_images_are_named_and_too_many_pixels_refused(photos):
    with pytest.raises(BadInput, match="smaller shape"):
        load(photos, "dataset.shape=[3,50000,50000]")
    (photos / "dark/empty.png").touch()
    save(Image.new("F", (4, 4), 0.8), photos / "dark/float.tif")
    (photos / "dark/cut.jpg").write_bytes((photos / "dark/a.JPG").read_bytes()[:-20])
    with pytest.raises(BadInput, match=r"dark/cut\.jpg.*dark/empty\.png.*float\.tif"):
        load(photos)


@pytest.fixture
def noise(tmp_path):
    for number, pixels in enumerate(
        np.random.RandomState(0).randint(256, size=(90, 20, 24, 3), dtype=np.uint8)
    ):
        save(
            Image.fromarray(pixels),
            tmp_path / f"noise/{'val' if number < 10 else 'train'}/{number % 3}/{number}.png",
        )
    return tmp_path / "noise"


def test_a_set_that_stays_on_the_disk_trains_the_same_model(noise, train, monkeypatch):
    line = f"dataset=folder data_dir={noise} dataset.shape=[3,16,16] dataset.test_samples=10"
    line += " augment=crop_flip epochs=2"
    held = train(line).record
    monkeypatch.setattr(folder, "MOST_BYTES_HELD", 1000)
    assert not isinstance(load(noise).train.pixels, np.ndarray)
    read = train(f"{line} loader_workers=1").record
    assert (read.verdict, read.weights_sha256, read.test_accuracy) == (
        "identical",
        held.weights_sha256,
        held.test_accuracy,
    )


def test_a_set_has_one_checksum_whatever_the_machines_memory(noise, monkeypatch):
    held, little = load(noise), psutil.virtual_memory()._replace(total=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    assert not isinstance((read := load(noise)).train.pixels, np.ndarray)
    assert read.sha256 == held.sha256


def test_an_image_that_is_damaged_is_named_when_its_turn_comes(noise, train, monkeypatch):
    monkeypatch.setattr(folder, "MOST_BYTES_HELD", 1000)

    def damage(spec):
        (noise / "train/2/47.png").write_bytes(b"")
        return spec

    run = train(
        f"dataset=folder data_dir={noise} dataset.shape=[3,16,16] epochs=1", fails=True, inject=damage
    )
    assert "cannot read the image" in run.record.error
    assert "2/47.png" in run.record.error

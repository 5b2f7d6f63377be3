"""An image folder as people keep them."""

import numpy as np
import psutil
import pytest
from data_files import load_folder as load
from data_files import save, write_noise, write_photos
from PIL import Image

from bench.errors import BadInput


@pytest.fixture
def photos(tmp_path):
    return write_photos(tmp_path)


@pytest.fixture
def noise(tmp_path):
    return write_noise(tmp_path)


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


def test_a_set_has_one_checksum_whatever_the_machines_memory(noise, monkeypatch):
    held, little = load(noise), psutil.virtual_memory()._replace(total=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: little)
    assert not isinstance((read := load(noise)).train.pixels, np.ndarray)
    assert read.sha256 == held.sha256

"""MNIST's and CIFAR's files, whole and damaged."""

import os
import pickle
import shutil
import struct
import tarfile

import numpy as np
import pytest
import torchvision
from data_files import CIFAR10, PIXELS, assert_is_our_cifar, labels_of, load, write_cifar, write_idx

from bench.errors import BadInput
from bench.harness.workloads.formats import read_cifar


def test_the_sample_is_the_start_of_mnist_as_torchvision_reads_it(tmp_path):
    write_idx(tmp_path / "MNIST/raw", lambda name: name.removesuffix(".gz"), unpack=True)
    images = load("mnist_sample")
    for split, is_train, count in ((images.train, True, 4000), (images.test, False, 1000)):
        theirs = torchvision.datasets.MNIST(tmp_path, train=is_train)
        assert np.array_equal(split.pixels[:, 0], theirs.data)
        assert np.array_equal(split.labels, theirs.targets)
        assert len(split) == count
    assert images.test.labels[:10].tolist() == [7, 2, 1, 0, 4, 1, 4, 9, 5, 9]


@pytest.mark.parametrize(
    ("inside", "rename", "unpack"),
    [
        ("", lambda name: name, False),
        ("MNIST/raw", lambda name: name, False),
        ("raw", lambda name: name[:-3], True),
        ("", lambda name: name, True),
        ("", lambda name: name[:-3], False),
        ("mnist", lambda name: name[:-3].replace("-idx", ".idx"), True),
        ("", lambda name: f"{name[:-3]}/{name[:-3]}", True),
    ],
)
def test_idx_files_read_alike_however_they_were_saved(tmp_path, inside, rename, unpack):
    root = tmp_path / "my data, é (1)"
    write_idx(root / inside, rename, unpack)
    assert load("mnist", root).sha256 == load("mnist_sample").sha256


@pytest.mark.parametrize("unpack", [False, True])
@pytest.mark.parametrize("keep", [0, 3, 10, -1])
def test_a_truncated_idx_file_is_named(tmp_path, unpack, keep):
    victim = write_idx(tmp_path, unpack=unpack) / "t10k-images-idx3-ubyte.gz"
    victim.write_bytes(victim.read_bytes()[:keep])
    with pytest.raises(BadInput, match=r"data_dir=.*t10k-images-idx3-ubyte.gz is truncated"):
        load("mnist", tmp_path)


def test_missing_data_is_not_downloaded_or_replaced(tmp_path):
    with pytest.raises(BadInput, match="no such folder"):
        load("mnist", tmp_path / "nowhere")
    with pytest.raises(BadInput, match="cifar-10-batches-py"):
        load("cifar10", tmp_path)
    (write_idx(tmp_path) / "train-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(BadInput, match="lacks train-labels"):
        load("mnist", tmp_path)
    with pytest.raises(BadInput, match="would not be read"):
        load("mnist_sample", tmp_path)


def test_mnist_is_not_taken_for_fashion_mnist(tmp_path):
    write_idx(tmp_path / "MNIST/raw")
    with pytest.raises(BadInput, match="holds mnist, not fashion_mnist"):
        load("fashion_mnist", tmp_path / "MNIST/raw")
    labels = write_idx(tmp_path / "FashionMNIST/raw") / "train-labels-idx1-ubyte.gz"
    labels.write_bytes(struct.pack(">II", 0x801, 4000) + bytes([9] * 4000))
    assert set(load("fashion_mnist", tmp_path).train.labels) == {9}


@pytest.mark.parametrize("protocol", [None, 2, 4, 5])
@pytest.mark.parametrize(
    ("name", "folders"),
    [
        ("cifar10", ("cifar-10-batches-bin", "cifar-10-batches-py")),
        ("cifar100", ("cifar-100-binary", "cifar-100-python")),
    ],
)
def test_cifar_reads_alike_in_every_layout(tmp_path, name, folders, protocol):
    folder = write_cifar(tmp_path / folders[protocol is not None], name, protocol)
    assert_is_our_cifar(load(name, folder), name)
    assert_is_our_cifar(load(name, tmp_path), name)
    with tarfile.open(
        tmp_path / f"cifar-{name[5:]}-{'python' if protocol else 'binary'}.tar.gz", "w:gz"
    ) as tar:
        tar.add(folder, folder.name)
    shutil.rmtree(folder)
    assert_is_our_cifar(load(name, tmp_path), name)


def test_cifar_as_python_2_pickled_it(tmp_path):
    """The official files hold every string, and the pixels, as Python 2's str."""
    for stem, part in CIFAR10.items():
        labels = b"".join(b"K" + bytes([label]) for label in labels_of("cifar10")[part])
        content = (
            b"\x80\x02}(U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
            b"(K\x01K\x04M\x00\x0c\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
            b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89T"
        )
        content += struct.pack("<I", 4 * 3072) + PIXELS[part].tobytes() + b"tbU\x06labels](" + labels + b"eu."
        (tmp_path / stem).write_bytes(content)
    assert np.array_equal(pickle.loads(content, encoding="latin1")["data"], PIXELS[20:])
    assert_is_our_cifar(load("cifar10", tmp_path), "cifar10")


@pytest.mark.parametrize(("protocol", "cut"), [(None, 1), (None, 3073), (None, 4 * 3073), (2, 100)])
def test_a_truncated_cifar_batch_is_named(tmp_path, protocol, cut):
    (victim,) = write_cifar(tmp_path, "cifar10", protocol).glob("data_batch_3*")
    victim.write_bytes(victim.read_bytes()[:-cut])
    with pytest.raises(BadInput, match=r"data_batch_3.* is truncated"):
        load("cifar10", tmp_path)


def test_pickled_data_cannot_run_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "it ran"),)

    write_cifar(tmp_path, "cifar10", protocol=2)
    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": MakesAFolder()}))
    with pytest.raises(BadInput, match=r"asks to run posix\.mkdir"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "it ran").exists()
    (tmp_path / "test_batch").write_bytes(pickle.dumps({"data": np.array([{}], object)}))
    with pytest.raises(BadInput, match="not of whole numbers"):
        load("cifar10", tmp_path)


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "labels", [np.array([7, 3], ">i4"), list(np.array([7, 3]))], ids=["array", "scalars"]
)
def test_a_subset_of_cifar_that_was_cut_with_numpy_keeps_its_labels(tmp_path, labels, protocol):
    batch = {"data": np.full((2, 3072), 9, np.uint8), "fine_labels": labels}
    for stem in ("train", "test"):
        (tmp_path / stem).write_bytes(pickle.dumps(batch, protocol))
    train, _ = read_cifar("cifar100", tmp_path)
    assert (train.labels.tolist(), set(train.pixels.flat)) == ([7, 3], {9})

"""The public data sets, fetched from a mirror on loopback."""

import functools
import hashlib
import http.server
import tarfile
import threading

import pytest
import torchvision
from data_files import assert_is_our_cifar, load, write_cifar, write_idx

from bench.errors import BadInput


@pytest.fixture
def mirror(tmp_path, monkeypatch, empty_cache):
    """torchvision's addresses for MNIST and CIFAR-10, pointed at loopback. Yields the paths fetched."""
    served = write_idx(tmp_path / "served")
    with tarfile.open(served / "cifar-10-python.tar.gz", "w:gz") as tar:
        tar.add(write_cifar(tmp_path / "cifar", "cifar10", 2), "cifar-10-batches-py")
    md5 = {path.name: hashlib.md5(path.read_bytes()).hexdigest() for path in served.iterdir()}
    fetch = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_GET(self):
            fetch.append(self.path)
            super().do_GET()

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=served)) as server:
        url = f"http://127.0.0.1:{server.server_port}/"
        mnist, cifar = torchvision.datasets.MNIST, torchvision.datasets.CIFAR10
        monkeypatch.setattr(mnist, "mirrors", [url + "gone/", url])
        monkeypatch.setattr(mnist, "resources", [(name, md5[name]) for name, _ in mnist.resources])
        monkeypatch.setattr(cifar, "url", url + cifar.filename)
        monkeypatch.setattr(cifar, "tgz_md5", md5[cifar.filename])
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield fetch
        server.shutdown()
        thread.join()


def test_a_set_is_fetched_once_for_all_ranks_and_runs(mirror, train):
    assert train("dataset=mnist nodes=3 steps=1").record.environment["data"]["train"] == 4000
    requests = len(mirror)
    load("mnist")
    assert len(mirror) == requests
    # torchvision asks for a file once to follow redirects, and once to save it.
    assert mirror.count("/train-images-idx3-ubyte.gz") == 2
    assert_is_our_cifar(load("cifar10"), "cifar10")


def test_a_download_with_another_checksum_is_not_kept(mirror, monkeypatch, empty_cache):
    monkeypatch.setattr(torchvision.datasets.CIFAR10, "tgz_md5", "0" * 32)
    with pytest.raises(BadInput, match=r"could not be downloaded.*data_dir=FOLDER"):
        load("cifar10")
    assert not list((empty_cache / "data/cifar10").iterdir())

import base64
import hashlib
import http.server
import multiprocessing
import os
import re
import ssl
import subprocess
import sysconfig
import threading
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import torch
from support import run_command

from bench.errors import BadInput
from bench.parallel.byteps import builder, source
from bench.parallel.byteps.patching import PATCHES, apply_patch
from bench.system import releases
from bench.system.ports import reserved_port

CONTENT = b"not much of an archive"
SMALL = releases.Release("byteps", "1.0", hashlib.sha256(CONTENT).hexdigest())


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    path = tmp_path_factory.mktemp("release") / source.RELEASE.file_name
    given = os.environ.get(source.ARCHIVE_VARIABLE)
    path.write_bytes(
        source.read_archive(source.RELEASE, Path(given)) if given else source.downloaded(source.RELEASE)
    )
    return path


@pytest.fixture
def quick_compiler(tmp_path, monkeypatch):
    """Stands in for g++ in tests of the builder. It notes each output, and can be told to fail."""
    script = tmp_path / "a compiler"
    script.write_text(
        '#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\n'
        'case $2 in *"${FAIL_ON:-nothing}"*) echo "x.cc:1: error: no good"; exit 1;; esac\n'
        f'echo "$2" >> "{tmp_path}/outputs"; touch "$2"\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("CXX", f"'{script}'")
    return tmp_path / "outputs"


@pytest.fixture
def index(monkeypatch, request, tmp_path):
    """A package index on loopback that wants a password, and is the only one that pip knows."""
    files = {"/simple/byteps/": b'<a href="../../files/byteps-1.0.tar.gz#sha256=0">it</a>'}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            allowed = self.headers["Authorization"] == "Basic " + base64.b64encode(b"me:s3cr@t").decode()
            path = urlsplit(self.path).path  # a proxy is asked for the whole address
            self.send_response(200 if allowed and path in files else 404)
            self.end_headers()
            self.wfile.write(files.get(path, b""))

    for name in [name for name in os.environ if re.search("^PIP_|_CA_BUNDLE$|(?i:_proxy$)", name)]:
        monkeypatch.delenv(name)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        scheme = getattr(request, "param", "http")
        if scheme == "https":
            server.socket = demanding_a_certificate(tmp_path / "key.pem").wrap_socket(
                server.socket, server_side=True
            )
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
        monkeypatch.setenv("PIP_INDEX_URL", f"{scheme}://me:s3cr%40t@127.0.0.1:{server.server_port}/simple")
        yield files
        server.shutdown()
        thread.join()


def demanding_a_certificate(path):
    """One that signs itself, and is both the server's and the client's."""
    subject = "-subj /CN=index -addext subjectAltName=IP:127.0.0.1"
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes {subject} -keyout -"
    path.write_bytes(subprocess.run(command.split(), check=True, capture_output=True).stdout)
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=path)
    context.load_cert_chain(path)
    context.verify_mode = ssl.CERT_REQUIRED
    return context


@pytest.mark.parametrize("index", ["https"], indirect=True)
@pytest.mark.parametrize(
    "trust",
    ["PIP_CERT", pytest.param("REQUESTS_CA_BUNDLE", marks=pytest.mark.exhaustive), "PIP_TRUSTED_HOST"],
)
def test_pips_certificates_are_used(index, trust, tmp_path, monkeypatch):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    monkeypatch.setenv("PIP_CLIENT_CERT", str(tmp_path / "key.pem"))
    with pytest.raises(BadInput, match="CERTIFICATE_VERIFY_FAILED"):
        releases.download(SMALL)
    monkeypatch.setenv(trust, "127.0.0.1" if "HOST" in trust else str(tmp_path / "key.pem"))
    assert releases.download(SMALL) == CONTENT


def test_pips_proxy_is_used(index, monkeypatch):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    monkeypatch.setenv("PIP_PROXY", f"http://{os.environ['PIP_INDEX_URL'].split('@')[1].split('/')[0]}")
    with reserved_port("127.0.0.1") as closed:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:s3cr%40t@127.0.0.1:{closed}/simple")
        assert releases.download(SMALL) == CONTENT


def test_the_release_comes_from_pips_index(index):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    assert releases.download(SMALL) == CONTENT


def test_the_index_may_be_named_in_pips_config_file(index, tmp_path, monkeypatch):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    # Last in pip's order, so that it also overrides this machine's own files.
    settings = f"[download]\nindex-url = {os.environ['PIP_INDEX_URL']}\nextra-index-url =\nfind-links =\n"
    (tmp_path / "pip.conf").write_text(settings)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL")
    assert releases.download(SMALL) == CONTENT


def test_a_download_with_another_hash_is_refused_without_showing_the_password(
    index, empty_cache, monkeypatch
):
    monkeypatch.setattr(source, "RELEASE", SMALL)
    index["/files/byteps-1.0.tar.gz"] = b"something else"
    with pytest.raises(BadInput, match=r"wrong sha256.*backend\.archive=PATH") as refusal:
        source.downloaded(SMALL)
    assert "s3cr" not in str(refusal.value)


def test_a_local_archive_with_another_hash_is_refused(tmp_path):
    (tmp_path / "byteps.tar.gz").write_bytes(CONTENT)
    with pytest.raises(BadInput, match=source.RELEASE.sha256):
        builder.ensure_built(str(tmp_path / "byteps.tar.gz"))


def test_the_cache_tells_pythons_torches_and_patches_apart(monkeypatch):
    folders = {builder.Build().folder, builder.Build(patches=PATCHES[:-1]).folder}
    monkeypatch.setattr(torch, "__version__", "2.0.0")
    folders.add(builder.Build().folder)
    monkeypatch.setattr(sysconfig, "get_config_var", lambda name: "cpython-399")
    assert len(folders | {builder.Build().folder}) == 4


def test_runs_that_start_at_once_build_once(archive, empty_cache, quick_compiler):
    with multiprocessing.get_context("fork").Pool(3) as pool:
        folders = pool.map(builder.ensure_built, [str(archive)] * 3, chunksize=1)
    assert len(set(folders)) == 1
    assert (folders[0] / "byteps/torch/ops.py").exists()
    assert quick_compiler.read_text().count("byteps/server/c_lib") == 1


def test_a_failed_build_names_its_error_and_is_not_cached(archive, empty_cache, quick_compiler, monkeypatch):
    monkeypatch.setenv("FAIL_ON", "van.cc")
    with pytest.raises(BadInput, match=r"error: no good.*\.log"):
        builder.ensure_built(str(archive))
    assert not [path for path in (empty_cache / "byteps").iterdir() if path.is_dir()]


def test_missing_python_headers_are_named(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    with pytest.raises(BadInput, match=r"no Python\.h.*apt install python3\.\d+-dev"):
        builder.ensure_built()


def test_without_a_compiler_the_other_backends_still_work(empty_cache, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, printed = run_command("-m", "backend=byteps,ddp", "steps=1", "out=out", cwd=tmp_path)
    assert status == 2
    assert "needs a C++ compiler" in printed
    assert "apt install g++" in printed
    assert [path.parent.name for path in tmp_path.glob("out/*/run.json")] == ["001_backend=ddp"]
    assert "identical" in printed


def test_a_hunk_is_placed_by_its_text_or_refused(tmp_path):
    patch = tmp_path / "p.patch"
    patch.write_text("Why.\n\n--- a/f\n+++ b/f\n@@ -4,2 +4,2 @@\n a\n-b\n+c\n")
    (tmp_path / "f").write_text("a\nb\nx\nx\na\nb\n")
    apply_patch(patch, tmp_path)
    assert (tmp_path / "f").read_text() == "a\nb\nx\nx\na\nc\n"
    (tmp_path / "f").write_text("a\nx\n")
    with pytest.raises(ValueError, match="does not fit f"):
        apply_patch(patch, tmp_path)

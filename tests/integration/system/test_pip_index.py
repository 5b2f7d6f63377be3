"""A release is downloaded as pip would: from its index, with its certificates and its proxy."""

import base64
import hashlib
import http.server
import os
import re
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

import pytest

from bench.errors import BadInput
from bench.parallel.building.builder import Library
from bench.system import cache
from bench.system.processes import reserved_port

CONTENT = b"not much of an archive"


SMALL = cache.Release("byteps", "1.0", hashlib.sha256(CONTENT).hexdigest())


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
        cache.download(SMALL)
    monkeypatch.setenv(trust, "127.0.0.1" if "HOST" in trust else str(tmp_path / "key.pem"))
    assert cache.download(SMALL) == CONTENT


def test_pips_proxy_is_used(index, monkeypatch):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    monkeypatch.setenv("PIP_PROXY", f"http://{os.environ['PIP_INDEX_URL'].split('@')[1].split('/')[0]}")
    with reserved_port("127.0.0.1") as closed:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:s3cr%40t@127.0.0.1:{closed}/simple")
        assert cache.download(SMALL) == CONTENT


def test_the_release_comes_from_pips_index(index):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    assert cache.download(SMALL) == CONTENT


def test_the_index_may_be_named_in_pips_config_file(index, tmp_path, monkeypatch):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    # Last in pip's order, so that it also overrides this machine's own files.
    settings = f"[download]\nindex-url = {os.environ['PIP_INDEX_URL']}\nextra-index-url =\nfind-links =\n"
    (tmp_path / "pip.conf").write_text(settings)
    monkeypatch.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
    monkeypatch.delenv("PIP_INDEX_URL")
    assert cache.download(SMALL) == CONTENT


def test_a_download_with_another_hash_is_refused_without_showing_the_password(index, empty_cache):
    index["/files/byteps-1.0.tar.gz"] = b"something else"
    with pytest.raises(BadInput, match=r"wrong sha256.*backend\.archive=PATH") as refusal:
        Library("BytePS", SMALL, "LOCKSTEP_BYTEPS_ARCHIVE").downloaded()
    assert "s3cr" not in str(refusal.value)


def test_without_an_index_the_release_comes_from_a_folder_of_pips(index, tmp_path, monkeypatch):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with pytest.raises(BadInput, match="not there"):
        cache.download(SMALL)
    (tmp_path / SMALL.file_name).write_bytes(CONTENT)
    assert cache.download(SMALL) == CONTENT


def test_a_trusted_host_is_still_reached_through_the_proxy(index, monkeypatch):
    index["/files/byteps-1.0.tar.gz"] = CONTENT
    monkeypatch.setenv("PIP_PROXY", f"http://127.0.0.1:{urlsplit(os.environ['PIP_INDEX_URL']).port}")
    monkeypatch.setenv("PIP_TRUSTED_HOST", "127.0.0.1")
    with reserved_port("127.0.0.1") as closed:
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:s3cr%40t@127.0.0.1:{closed}/simple")
        assert cache.download(SMALL) == CONTENT

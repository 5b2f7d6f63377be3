"""A project's released file, found on the user's package index and verified by its hash.

`pip download` would run a source release's setup.py, which fails for BytePS, so we read the index ourselves.
"""

import ast
import base64
import hashlib
import http.client
import os
import ssl
import subprocess
import sys
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from bench.errors import BadInput
from bench.system.cache import cache_dir, cache_lock
from bench.system.progress import print_stderr

_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Release:
    project: str
    version: str
    sha256: str
    suffix: str = ".tar.gz"

    @property
    def file_name(self) -> str:
        return f"{self.project}-{self.version}{self.suffix}"

    @property
    def page(self) -> str:
        return f"https://pypi.org/project/{self.project}/{self.version}/#files"

    @property
    def path(self) -> Path:
        return cache_dir() / self.project / self.file_name

    def matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


def fetch(release: Release) -> Path:
    with cache_lock(release.path, print_stderr):
        if not (release.path.exists() and release.matches(release.path.read_bytes())):
            release.path.write_bytes(download(release))
    return release.path


def download(release: Release) -> bytes:
    pip = _pip_settings()
    failures = []
    for page in _pages(pip, release.project):
        try:
            content = _fetch(release, page, pip)
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{_without_credentials(page)} ({getattr(error, 'reason', error)})")
            continue
        if release.matches(content):
            return content
        failures.append(f"{_without_credentials(page)} (its copy has the wrong sha256)")
    raise BadInput(
        f"Cannot fetch {release.file_name}. Tried: {'; '.join(failures) or 'nothing, as pip has no index'}. "
        f"Download it from {release.page} and save it as {release.path}."
    )


def _pip_settings() -> dict[str, str]:
    """pip's configuration files and variables, later sources overriding earlier ones as in pip."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    entries = dict(line.split("=", 1) for line in listing.stdout.splitlines() if "=" in line)
    settings = {
        key.removeprefix(section): ast.literal_eval(value)
        for section in ("global.", "install.", "download.")
        for key, value in entries.items()
        if key.startswith(section)
    }
    # Read the variables directly, since an environment made by uv has no pip.
    return settings | {
        name.removeprefix("PIP_").lower().replace("_", "-"): value
        for name, value in os.environ.items()
        if name.startswith("PIP_") and value
    }


def _pages(pip: dict[str, str], project: str) -> Iterator[str]:
    def as_url(place: str) -> str:
        return place if "://" in place else Path(place).expanduser().absolute().as_uri()

    yield from map(as_url, pip.get("find-links", "").split())
    if pip.get("no-index", "0").lower() in ("0", "false", "no", "off"):
        indexes = [pip.get("index-url", "https://pypi.org/simple"), *pip.get("extra-index-url", "").split()]
        yield from (f"{as_url(index).rstrip('/')}/{project}/" for index in indexes)


def _fetch(release: Release, page: str, pip: dict[str, str]) -> bytes:
    login = urlsplit(page)
    page = _without_credentials(page)

    def get(url: str) -> tuple[bytes, str]:
        request = urllib.request.Request(url, headers={"Accept": "text/html, */*;q=0.1"})
        if login.username and urlsplit(url).netloc == urlsplit(page).netloc:
            token = base64.b64encode(unquote(f"{login.username}:{login.password or ''}").encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        with _opener(pip, url).open(request, timeout=_TIMEOUT_SECONDS) as response:
            return response.read(), response.url

    if login.scheme == "file" and (folder := Path(unquote(login.path))).is_dir():
        if (folder / release.file_name).exists():
            return (folder / release.file_name).read_bytes()
        if not (folder / "index.html").exists():
            raise FileNotFoundError("not there")
        page = (folder / "index.html").as_uri()
    listing, base = get(page)
    links = _Links()
    links.feed(listing.decode(errors="replace"))
    for link in links.found:
        if urlsplit(link).path.endswith(release.file_name):
            return get(urljoin(base, link).partition("#")[0])[0]
    raise FileNotFoundError("not listed")


def _opener(pip: dict[str, str], url: str) -> urllib.request.OpenerDirector:
    """With pip's proxy and certificates. Even a host that is only trusted must give the right hash."""
    context = ssl.create_default_context()
    bundles = (pip.get("cert"), os.environ.get("REQUESTS_CA_BUNDLE"), os.environ.get("CURL_CA_BUNDLE"))
    for path in (Path(bundle).expanduser() for bundle in bundles if bundle):
        context.load_verify_locations(*((None, path) if path.is_dir() else (path, None)))
    if "client-cert" in pip:
        context.load_cert_chain(Path(pip["client-cert"]).expanduser())
    if {urlsplit(url).netloc, urlsplit(url).hostname} & set(pip.get("trusted-host", "").split()):
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    proxies = dict.fromkeys(("http", "https"), pip["proxy"]) if pip.get("proxy") else None
    return urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context)
    )


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()


class _Links(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for name, value in attrs if tag == "a" and name == "href" and value]

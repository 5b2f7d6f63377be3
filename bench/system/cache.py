"""The folder for what is built or downloaded once and shared by all runs, and the releases fetched into it.

A release comes from the package index that the user's pip would ask, and is verified by its hash. `pip
download` cannot do that for us, since it runs a source release's setup.py, which fails for BytePS. Nor can
the library `unearth`, which goes round the user's proxy for a trusted host.
"""

import ast
import base64
import hashlib
import html
import http.client
import os
import re
import ssl
import subprocess
import sys
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import filelock
import platformdirs

from bench.errors import BadInput
from bench.system.console import print_stderr

DOWNLOAD_TIMEOUT_SECONDS = 60


def cache_dir() -> Path:
    chosen = os.environ.get("LOCKSTEP_CACHE")
    return Path(chosen).expanduser().absolute() if chosen else platformdirs.user_cache_path("lockstep")


def in_cache(*parts: str) -> Path:
    """Return the path of an entry, which need not exist. Refuse a cache that is closed to this user."""
    entry = cache_dir().joinpath(*parts)
    try:
        with suppress(FileNotFoundError, NotADirectoryError):
            entry.stat()
    except OSError as error:
        raise _unusable("read", entry, error) from error
    return entry


def _unusable(action: str, entry: Path, error: OSError) -> BadInput:
    return BadInput(
        f"Cannot {action} the cache at {entry.parent}: {error.strerror}. "
        "Set LOCKSTEP_CACHE to a folder that you can write to."
    )


@contextmanager
def cache_lock(entry: Path, report: Callable[[str], None] = print_stderr) -> Iterator[None]:
    """Hold the right to create `entry`. The kernel releases it if the holder is killed."""
    lock = filelock.FileLock(f"{entry}.lock")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            report(f"Waiting for another run that is preparing {entry}")
            lock.acquire()
    except OSError as error:
        raise _unusable("write to", entry, error) from error
    try:
        yield
    finally:
        lock.release()


@dataclass(frozen=True)
class Release:
    """One file that a project has published on PyPI."""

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
        return in_cache(self.project, self.file_name)

    def matches(self, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256


def fetch(release: Release) -> Path:
    """Return the release's path in the cache, after downloading it if it is missing or damaged."""
    with cache_lock(release.path):
        if not (release.path.exists() and release.matches(release.path.read_bytes())):
            release.path.write_bytes(download(release))
    return release.path


def download(release: Release) -> bytes:
    """Return the release's content, from the first of pip's sources whose copy has the right hash."""
    pip = _pip_settings()
    failures = []
    for page in _pages(pip, release.project):
        try:
            content = _download_from(page, release.file_name, pip)
            if not release.matches(content):
                raise ValueError("its copy has the wrong sha256")
            return content
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{_without_credentials(page)} ({getattr(error, 'reason', error)})")
    raise BadInput(
        f"Cannot fetch {release.file_name}. Tried: {'; '.join(failures) or 'nothing, as pip has no index'}. "
        f"Download it from {release.page} and save it as {release.path}."
    )


def _pip_settings() -> dict[str, str]:
    """Read pip's configuration files and variables. Later sources override earlier ones, as in pip."""
    listing = subprocess.run([sys.executable, "-m", "pip", "config", "list"], capture_output=True, text=True)
    settings = {}
    for section in ("global", "install", "download"):
        for key, value in re.findall(rf"^{section}\.(.+?)=(.*)", listing.stdout, re.MULTILINE):
            settings[key] = ast.literal_eval(value)
    # The variables are read directly, since an environment made by uv has no pip.
    for name, value in os.environ.items():
        if name.startswith("PIP_") and value:
            settings[name.removeprefix("PIP_").lower().replace("_", "-")] = value
    return settings


def _pages(pip: dict[str, str], project: str) -> list[str]:
    """Return the URLs of the pages or folders that may list the project's files."""
    places = pip.get("find-links", "").split()
    if pip.get("no-index", "0").lower() in ("0", "false", "no", "off"):
        indexes = [pip.get("index-url", "https://pypi.org/simple"), *pip.get("extra-index-url", "").split()]
        places += [f"{index.rstrip('/')}/{project}/" for index in indexes]
    return [place if "://" in place else Path(place).expanduser().absolute().as_uri() for place in places]


def _download_from(page: str, file_name: str, pip: dict[str, str]) -> bytes:
    login = urlsplit(page)
    page = _without_credentials(page)

    def get(url: str) -> tuple[bytes, str]:
        request = urllib.request.Request(url, headers={"Accept": "text/html, */*;q=0.1"})
        # Only the page's own host may see the password, whatever it links or redirects to.
        if login.username and urlsplit(url).netloc == urlsplit(page).netloc:
            token = base64.b64encode(unquote(f"{login.username}:{login.password or ''}").encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        with _opener(pip, url).open(request, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response:
            return response.read(), response.url

    folder = Path(unquote(login.path))
    if login.scheme == "file" and folder.is_dir():
        if (folder / file_name).exists():
            return (folder / file_name).read_bytes()
        if not (folder / "index.html").exists():
            raise FileNotFoundError("not there")
        page = (folder / "index.html").as_uri()
    listing, base = get(page)
    for link in re.findall(r"""href=["']?([^"'#> ]+)""", html.unescape(listing.decode(errors="replace"))):
        if urlsplit(link).path.endswith(file_name):
            return get(urljoin(base, link))[0]
    raise FileNotFoundError("not listed")


def _opener(pip: dict[str, str], url: str) -> urllib.request.OpenerDirector:
    """Return an opener with pip's proxy and certificates. A trusted host must still give the right hash."""
    context = ssl.create_default_context()
    bundles = (pip.get("cert"), os.environ.get("REQUESTS_CA_BUNDLE"), os.environ.get("CURL_CA_BUNDLE"))
    for path in (Path(bundle).expanduser() for bundle in bundles if bundle):
        if path.is_dir():
            context.load_verify_locations(capath=path)
        else:
            context.load_verify_locations(cafile=path)
    if "client-cert" in pip:
        context.load_cert_chain(Path(pip["client-cert"]).expanduser())
    if {urlsplit(url).netloc, urlsplit(url).hostname} & set(pip.get("trusted-host", "").split()):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    proxies = dict.fromkeys(("http", "https"), pip["proxy"]) if pip.get("proxy") else None
    return urllib.request.build_opener(
        urllib.request.ProxyHandler(proxies), urllib.request.HTTPSHandler(context=context)
    )


def _without_credentials(url: str) -> str:
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl()

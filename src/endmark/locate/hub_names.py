"""Parses the ways to name a model on the hub: `org/repo`, `hf://` URIs, and the URLs of its web pages."""

import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote

_SITES = ("huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co")
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/pr/\d+|[^:/\s]+)"
_FILE = r".+\.(?i:gguf)|(?:adapter_)?config\.json"
_SHORT = re.compile(rf"{_REPO}(?:@{_REVISION})?(?::(?P<tag>[\w.-]+)|/(?P<path>{_FILE}))?", re.ASCII)
_URI = re.compile(rf"(?:models/)?{_REPO}(?:@{_REVISION})?(?::(?P<tag>[\w.-]+)|/(?P<path>.*))?", re.ASCII)
_PAGE = re.compile(rf"{_REPO}/(?P<view>tree|blob|resolve|raw)/{_REVISION}(?:/(?P<path>.*))?", re.ASCII)
# Sections of the hub's site, which appear in a URL where a model's organisation would.
_SITE_SECTIONS = ("api/", "buckets/", "collections/", "datasets/", "spaces/")
# The URL of a file with one of these extensions names the model that the file belongs to.
_SOURCE_FILES = (".json", ".jinja", ".md", ".safetensors")


class HubName(NamedTuple):
    repo: str
    revision: str | None = None
    tag: str | None = None
    file: str | None = None
    folder: str = ""

    @property
    def prefix(self) -> str:
        """The start of the names that reports give to its files."""
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


def parse_short_name(name: str) -> HubName | None:
    """`org/repo`, with `@REV`, and `:TAG`, `/FILE.gguf` or `/config.json`."""
    match = _SHORT.fullmatch(name)
    if not match or match["repo"].endswith(".gguf"):
        return None
    return HubName(match["repo"], match["revision"], match["tag"], match["path"])


def parse_address(name: str) -> HubName | None:
    """An `hf://` name, or an address on the hub's site or on the mirror, with or without its scheme."""
    scheme, _, rest = name.partition("://") if "://" in name else ("", "", name)
    if scheme.lower() == "hf":
        match = None if rest.startswith(_SITE_SECTIONS) else _URI.fullmatch(rest)
        if not match:
            return None
        path = match["path"] or ""
        return _at(match["repo"], match["revision"], path, path.lower().endswith(".gguf"), match["tag"])
    path, _, query = rest.partition("#")[0].partition("?")
    inside = _inside_site(path) if scheme.lower() in ("", "http", "https") else None
    if inside is None or inside.startswith(_SITE_SECTIONS):
        return None
    shown = parse_qs(query).get("show_file_info", [""])[0]
    if page := _PAGE.fullmatch(inside):
        is_file = bool(shown) or page["view"] != "tree"
        return _at(page["repo"], page["revision"], shown or unquote(page["path"] or ""), is_file)
    short = parse_short_name(unquote(inside))
    if short and short.file and scheme:
        return None  # The hub has no such page, but a mirror's server may have such a file.
    return _at(short.repo, short.revision, shown, is_file=True) if short and shown else short


def is_on_endpoint(url: str) -> bool:
    from huggingface_hub import constants

    return url.startswith(constants.ENDPOINT.rstrip("/") + "/")


def _inside_site(address: str) -> str | None:
    from huggingface_hub import constants

    mirror = constants.ENDPOINT.rpartition("://")[2].rstrip("/")
    for site in (mirror, *_SITES):
        if address.lower().startswith(f"{site.lower()}/"):
            return address[len(site) :].strip("/")
    return None


def _at(repo: str, revision: str | None, path: str, is_file: bool, tag: str | None = None) -> HubName:
    revision = revision and unquote(revision)
    if path.endswith(_SOURCE_FILES):
        return HubName(repo, revision, folder=path.rpartition("/")[0])
    if is_file and path:
        return HubName(repo, revision, file=path)
    return HubName(repo, revision, tag, folder=path.strip("/"))

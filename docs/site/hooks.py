"""MkDocs hooks that make a site of the manual, whose pages are written to be read in the repository too.

They build the navigation from the index, fill in the reference of the Python API, and add a page for each file outside
`docs/` that the manual links to.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mkdocs.config.defaults import MkDocsConfig
    from mkdocs.structure.files import Files
    from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[2]
DOCS = ROOT / "docs"
_COPIES = "repository"  # the site's folder for files from outside docs/
_RELATIVE_LINK = re.compile(r"(?<=\]\()[^)#:\s]+(?=[#)])")
_MEMBERS_FOR_USERS = {"Recipe": "load, override, to_yaml"}  # the class's other members serve Packtrain itself
_IMAGES = (".png", ".svg")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".json": "json"}


def navigation(docs: Path) -> list[dict[str, Any]]:
    """Return a section for each heading of the index, and a last one for any pages that the index does not list."""
    sections = {}
    for section in (docs / "index.md").read_text().split("\n## ")[1:]:
        sections[section.partition("\n")[0]] = dict(re.findall(r"(?m)^- \[(.+?)\]\((.+?)\)", section))
    listed = {"index.md", *(path for pages in sections.values() for path in pages.values())}
    unlisted = sorted({page.relative_to(docs).as_posix() for page in docs.rglob("*.md")} - listed)
    entries = [{name: [{title: path} for title, path in pages.items()]} for name, pages in sections.items()]
    return [{"Home": "index.md"}, *entries, *([{"More": unlisted}] if unlisted else [])]


def api_reference() -> str:
    """Return an mkdocstrings directive for each public name: the functions first, and the exceptions last."""
    import packtrain

    exceptions = {name for name, value in vars(packtrain).items() if isinstance(value, type)}
    names = sorted(packtrain.__all__, key=lambda name: (name in exceptions, name[0].isupper(), name))
    options = {name: f"\n    options:\n      members: [{members}]" for name, members in _MEMBERS_FOR_USERS.items()}
    return "\n\n".join(f"::: packtrain.{name}{options.get(name, '')}" for name in names)


def _linked_files(page: Path) -> set[Path]:
    """Return the repository's files outside docs/ that this page links to."""
    targets = ((page.parent / link).resolve() for link in _RELATIVE_LINK.findall(page.read_text()))
    return {path for path in targets if path.is_file() and path.is_relative_to(ROOT) and not path.is_relative_to(DOCS)}


def _site_path(file: Path) -> str:
    if file.is_relative_to(DOCS):
        return file.relative_to(DOCS).as_posix()
    path = f"{_COPIES}/{file.relative_to(ROOT).as_posix()}"
    return path if file.suffix in (".md", *_IMAGES) else f"{path}.md"


def _with_site_links(page: Path, markdown: str) -> str:
    """Point the page's relative links at the places that their targets have in the site."""

    def relocated(link: re.Match[str]) -> str:
        target = (page.parent / link[0]).resolve()
        if not (target.is_file() and target.is_relative_to(ROOT)):
            return link[0]  # MkDocs reports it
        return os.path.relpath(_site_path(target), os.path.dirname(_site_path(page)) or ".")

    return _RELATIVE_LINK.sub(relocated, markdown)


def _content_of_copy(file: Path) -> str | bytes:
    if file.suffix in _IMAGES:
        return file.read_bytes()
    if file.suffix == ".md":
        return _with_site_links(file, file.read_text())
    return f"# `{file.relative_to(ROOT)}`\n\n````{_LANGUAGES.get(file.suffix, 'text')}\n{file.read_text()}````\n"


def anchor(heading: str, separator: str = "-") -> str:
    """Return the name by which the manual's links refer to a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).strip().replace(" ", separator)


def on_config(config: MkDocsConfig) -> None:
    config.nav = navigation(DOCS)
    config.mdx_configs["toc"]["slugify"] = anchor


def on_files(files: Files, config: MkDocsConfig) -> None:
    from mkdocs.structure.files import File, InclusionLevel

    copied: set[Path] = set()
    pages = list(DOCS.rglob("*.md"))
    while pages:
        for file in sorted(_linked_files(pages.pop()) - copied):
            copied.add(file)
            content = _content_of_copy(file)
            files.append(File.generated(config, _site_path(file), content=content, inclusion=InclusionLevel.NOT_IN_NAV))
            if file.suffix == ".md":
                pages.append(file)


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    if page.file.src_uri.startswith(f"{_COPIES}/"):
        return markdown
    markdown = _with_site_links(DOCS / page.file.src_uri, markdown)
    return markdown.replace("<!-- generated: api -->", api_reference())

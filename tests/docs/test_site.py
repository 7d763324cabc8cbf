"""The parts of the site's build that need no MkDocs: its navigation, and its generated references."""

import re

import packtrain
from docs.site.hooks import DOCS, api_reference, navigation
from docs.site.references import command_reference, key_reference, pages


def test_a_page_that_the_index_does_not_list_is_still_in_the_navigation(tmp_path):
    (tmp_path / "index.md").write_text("# Manual\n\nSee [new](new.md).\n\n## Training\n\n- [Data](data.md): files.\n")
    (tmp_path / "data.md").touch()
    (tmp_path / "new.md").touch()
    assert navigation(tmp_path) == [{"Home": "index.md"}, {"Training": [{"Data": "data.md"}]}, {"More": ["new.md"]}]


def test_the_reference_has_every_command_that_the_manual_uses_with_its_options():
    sections = dict(section.split("\n", 1) for section in command_reference().split("## ")[1:])
    manual = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    used = re.findall(r"(?m)^packtrain ((?:data |cache )?\w[\w-]*)", manual)
    assert {"train", "data show"} <= set(used) <= set(sections)
    assert "`--accept-changes`" in sections["train"]


def test_the_reference_has_every_public_name():
    assert sorted(re.findall(r"::: packtrain\.(\w+)", api_reference())) == sorted(packtrain.__all__)


def test_the_generated_pages_are_up_to_date():
    stale = [page.name for page, text in pages().items() if page.read_text() != text]
    assert not stale, "run `make references`"


def test_a_keys_entry_has_its_default_its_values_and_its_mark():
    rows = {row.split("`")[1]: row for row in key_reference().splitlines() if row.startswith("| `")}
    assert rows["optim.schedule"].startswith(r"| `optim.schedule` \* | `cosine` | How the rate changes")
    assert rows["optim.schedule"].endswith(" The values are `constant`, `linear`, `cosine` and `wsd`. |")
    assert rows["run.from"].startswith("| `run.from` |  | With `RUN@N`")

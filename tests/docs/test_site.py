"""The parts of the site's build that need no MkDocs: its navigation, and its generated references."""

import re

import packtrain
from docs.site.hooks import DOCS, api_reference, command_reference, navigation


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

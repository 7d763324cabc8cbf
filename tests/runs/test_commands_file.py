import pytest

from packtrain.runs.folder import RunFolder
from packtrain.runs.steering.commands import Commands
from packtrain.storage.location import Location


def test_a_damaged_file_is_named_and_the_run_is_understood_from_its_recipe(make_recipe, tmp_path):
    (tmp_path / "commands.json").write_text('{"version": 1, "sta')
    with pytest.warns(UserWarning, match=r"commands\.json is damaged"):
        commands = Commands.of(RunFolder(Location.of(tmp_path)), make_recipe())
    assert commands.first["optim.lr"] == 3e-3

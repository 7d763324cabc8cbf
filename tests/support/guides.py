"""Following a guide of the manual as its reader does: its files are saved, and its commands run in order."""

import re
import shlex
import subprocess
import sys

from tests.support.installs import ROOT

_BLOCK = re.compile(r"(?s)(?:Save this as `([^`]+)`(?:(?!```).)*)?```(sh|yaml|python)\n(.*?)```")


class Guide:
    """`shrunk` maps pieces of the guide's text to what takes their place."""

    def __init__(self, name, folder, variables, shrunk=()):
        self._folder, self._variables, self._commands = folder, variables, []
        text = (ROOT / f"docs/guides/{name}.md").read_text()
        for piece, smaller in dict(shrunk).items():
            assert piece in text
            text = text.replace(piece, smaller)
        for file, kind, code in _BLOCK.findall(text):
            if kind == "yaml":
                (folder / file).write_text(code)
            elif kind == "python":
                self._commands.append(f"python -c {shlex.quote(code)}")
            else:
                self._commands += [code] if "<<'END'" in code else code.splitlines()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        assert kind or self._commands == []

    def run(self, beginning, more=""):
        """The next command, which must begin so. Returns what it printed."""
        command = self._commands.pop(0)
        assert command.startswith(beginning)
        options = {"cwd": self._folder, "env": self._variables, "capture_output": True, "text": True}
        done = subprocess.run(["bash", "-c", f"{command} {more}"], **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout


def with_this_python(variables):
    return variables | {"PATH": f"{sys.prefix}/bin:{variables['PATH']}"}

"""The `packtrain` command, run in this process."""

from typer.testing import CliRunner

from packtrain.cli.main import app


def command(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout

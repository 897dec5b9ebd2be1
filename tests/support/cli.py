"""Running the command line in this process."""

import re

from typer.testing import CliRunner

from regraft.cli import app


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def named_size(refusal):
    """The `--memory` that a refusal says would do."""
    return re.search(r"with\s+--memory\s+(\S+)\.", str(refusal))[1]

import pytest
from support import cli


@pytest.mark.parametrize("command", ["run", "resume"])
def test_a_missing_argument_is_a_usage_error(command):
    """Older versions of typer pass None on, beside a newer click."""
    assert "Missing argument" in cli(command, expect=2)

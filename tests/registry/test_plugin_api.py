"""A plugin gets from the public API what the built-in parts get."""

import pytest
from support import add_parts, mistakes, train

import regkit

pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    ("package", "command"), [(None, "absent_module"), ("absent[all]", "'absent[all]'")]
)
def test_a_missing_library_is_reported_by_the_check(package, command):
    add_parts(
        f"""
        @regkit.Model.register
        class Needy(TinyNet):
            @staticmethod
            def check_arguments():
                regkit.require("json", "absent_module", purpose="Needy", package={package!r})
        """
    )
    message = mistakes("model=needy")["model"]
    assert f"Needy needs absent_module: pip install {command}" in message


def test_a_derived_seed_is_the_one_that_stored_runs_were_split_with():
    assert regkit.seeds.derive(0, "cats") == 799110261


def test_a_long_record_can_stay_off_the_terminal(capsys):
    add_parts(
        """
        import logging

        @regkit.Hook.register
        class Talks:
            def around_run(self, run):
                text = f"Evaluates every {run.trainer['eval_every']} steps"
                logging.getLogger("talks").warning(text, extra={"file_only": True})
                yield
        """
    )
    run = train("hooks.talks=true")
    assert "Evaluates every 5 steps" in run.log_file(0).read_text()
    assert "Evaluates every" not in capsys.readouterr().err

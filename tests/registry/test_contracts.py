"""What each kind declares: for editors and mypy, for `regkit describe`, and for near misses."""

import re
import sys

import pytest
from support import ROOT, add_parts, call, cli, mistakes, resume, train, write

import regkit
from regkit.kinds import declarations
from regkit.kinds.contracts import KINDS
from regkit.kinds.declarations import near_misses


def test_mypy_checks_a_plugin_against_its_kind():
    plugin = """
        from collections.abc import Iterator
        import regkit

        class Good(regkit.Hook):
            draws_nothing = True
            @staticmethod
            def check_arguments(every: int) -> None: ...
            def around_step(self, each: regkit.Step) -> Iterator[None]:
                yield

        class Bad(regkit.Hook):
            def around_step(self) -> None: ...
            optional = "yes"

        class Rows(regkit.Dataset):
            def reseed(self, seed: str) -> None: ...
    """
    write("typed.py", plugin)
    options = "--follow-imports=silent", "--no-site-packages"
    output = call(
        ["env", f"MYPYPATH={ROOT}", sys.executable, "-m", "mypy", "typed.py", *options], 1
    )
    assert set(re.findall(r"typed.py:(\d+): error", output)) == {"12", "13", "16"}


def test_a_kind_hides_no_member_of_another_base(project):
    add_parts(
        """
        class Counting:
            def before_update(self, step):
                regkit.log("seen", step.number)

        @regkit.Hook.register
        class Both(regkit.Hook, Counting): ...
        """
    )
    assert train("hooks.both=true", "trainer.steps=1").summary["seen"] == 1


def test_check_and_run_refuse_near_misses(project):
    add_parts(
        """
        @regkit.Task.register
        class Pairs:
            whole_bach = True
            def step(self, model, batch):
                return model(batch[0]).mean()

        @regkit.Hook.register
        class Tally:
            def __init__(self):
                self.draw_nothing = True
            def before_update(self, step): ...
            def state_dcit(self): ...
        """
    )
    for command in ("check", "run", "sweep"):
        seeds = "seed=1,2" if command == "sweep" else "seed=1"
        output = cli(command, "exp.yaml", "task=pairs", "hooks.tally=true", seeds, expect=2)
        assert re.findall(r"regkit ignores (.*?[?]) If", output) == [
            "'whole_bach' on Pairs. Did you mean 'whole_batch'?",
            "'draw_nothing' on Tally. Did you mean 'draws_nothing'?",
            "'state_dcit' on Tally. Did you mean 'state_dict'?",
        ]


@pytest.mark.parametrize(
    ("member", "key"),
    [
        ("WHOLE_BATCH = True", "task=built"),
        ("wholeBatch = True", "task=slip"),
        ("def arond_step(self, step): yield", "hooks.slip=true"),
        ("def on_epoch_end(self, step): ...", "hooks.slip=true"),
        ("def before_updat(self, step): ...", "hooks.slip=true"),
    ],
)
def test_a_slip_is_refused_in_a_subclass_and_in_what_a_function_returns(project, member, key):
    add_parts(
        f"""
        class Base:
            whole_batch = False
            def step(self, model, batch): return model(batch[0]).mean()
            def before_update(self, step): ...

        @regkit.Task.register
        @regkit.Hook.register
        class Slip(Base):
            {member}

        regkit.Task.register(name="built")(lambda: Slip())
        """
    )
    with pytest.raises(regkit.UserError, match=r"regkit ignores '\w+' on Slip"):
        train(key)


def test_names_that_the_code_itself_uses_are_let_through(project):
    add_parts(
        """
        import functools

        @regkit.Dataset.register
        class Padded(Rows):
            def __init__(self):
                super().__init__()
                self.pad_samples, self.target_scale, self.vocab_sz = 2, 3.0, 3
            def __len__(self): return super().__len__() + 0 * self.pad_samples

        @regkit.Hook.register
        class Scaled:
            def __init__(self, data): self.state_dir = data.train.target_scale
            def before_update(self, step): self.on_update(self.scale)
            @functools.cached_property
            def scale(self): return self.on_first_use()
            def on_first_use(self): return self.state_dir
            def on_update(self, scale): regkit.log("scale", scale)
        """
    )
    keys = "data.train=padded", "model.classes={_from_:data.train.vocab_sz}", "hooks.scaled=true"
    assert train(*keys, "trainer.steps=1").summary["scale"] == 3


def test_a_stored_run_with_a_slip_goes_on(project, monkeypatch):
    add_parts(
        """
        @regkit.Hook.register
        class Slip:
            draw_nothing = True
            def before_update(self, step): ...

        regkit.Hook.register(name="built")(lambda: Slip())
        """
    )
    keys = "hooks.slip=true", "hooks.built=true", "trainer.steps=1"
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(declarations, "near_misses", lambda kind, factory: {})
        run = train(*keys)
    assert resume(run, "trainer.steps=2").step == 2
    with pytest.raises(regkit.ConfigError, match=r"hooks\.other"):
        resume(run, "trainer.steps=3", "hooks.other={_name_:slip}")


def test_near_misses_on_a_function_and_of_a_single_word():
    def job(loop): ...

    job.take_steps = False
    assert near_misses(regkit.Job, job) == {"take_steps": "takes_steps"}
    rows = type("Rows", (), {"colate": lambda self, samples: samples, "lenghts": []})
    assert near_misses(regkit.Dataset, rows) == {"colate": "collate", "lenghts": "lengths"}
    assert near_misses(regkit.Dataset, type("Rows", (), {"collate_fn": 1})) == {
        "collate_fn": "collate"
    }


def test_ordinary_names_are_no_near_misses():
    class Rows:
        label = length = None

        def __init__(self):
            self.encoder = self.decoder = self.seed = self.tokenize = self.contexts = None
            self.id_column = "id"

        def __setitem__(self, index, value): ...

    class Scheme:
        def load_weights(self): ...

    assert not near_misses(regkit.Dataset, Rows)
    assert not near_misses(regkit.InitScheme, Scheme)
    assert not near_misses(regkit.Hook, type("Hook", (), {"log_metrics": 1, "state_dicts": 1}))


def test_an_inherited_stub_is_no_method(project):
    add_parts(
        """
        @regkit.Task.register
        class Slip(regkit.Task):
            def setp(self, model, batch): ...
        """
    )
    assert "it has no method step" in mistakes("task=slip")["task"]


@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.__name__)
def test_no_built_in_has_a_near_miss(kind):
    for name in kind.registered_names():
        assert not near_misses(kind, kind.get_value_from_registry(name)), name


def test_describe_prints_a_contract():
    output = cli("describe", "hook")
    assert "def around_step(self, step: Step) -> Iterator[None]\n    Around loading" in output
    assert "same_on_all_ranks: bool\n    The state is the same" in output
    assert "supplies by name: data." in output

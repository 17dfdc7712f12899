"""An export is checked and can be written again, and an extension loses no result."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from support import FIXTURES, add_parts, assert_same_run, cli, resume, train, weights, write

import regkit
from regkit.lifecycle import start
from regkit.runs import checkpoints, exports

pytestmark = pytest.mark.usefixtures("project")


def zero_the_end(file):
    Path(file).write_bytes(Path(file).read_bytes()[:-64] + bytes(64))


def export(run, step, files):
    with exports.creating(run, step) as folder:
        for name, text in files.items():
            write(folder / name, text)


@pytest.mark.parametrize("damage", [zero_the_end, Path.unlink])
@pytest.mark.parametrize("repair", [resume, lambda run: train("hooks.ema=true", out=run.dir)])
def test_a_damaged_export_is_refused_and_written_again(damage, repair):
    run, twin = train("hooks.ema=true", out="run"), train("hooks.ema=true")
    damage(run.weights_file)
    for use in (
        run.load_model,
        lambda: start.predict(run.dir, (), Path("out.csv"), None, None),
        lambda: train("job=evaluate", "job.source=run"),
        lambda: train("job=evaluate", "job.source=run/model.safetensors"),
        lambda: train("init={_name_:pretrained,source:run}"),
        lambda: train("init={_name_:pretrained,source:run/model.safetensors}"),
    ):
        with pytest.raises(regkit.UserError, match=r"damaged: model.*regkit resume|There is no"):
            use()
    assert_same_run(repair(run), twin)


def test_a_sweep_writes_a_points_export_again():
    cli("sweep", "exp.yaml", "seed=0,1", "--out", "sweep")
    zero_the_end("sweep/1/model.safetensors")
    cli("resume", "sweep")
    assert_same_run("sweep/1", train("seed=1"))
    assert len(regkit.Run("sweep/0").read_record()["attempts"]) == 1


def test_a_run_whose_weights_were_all_deleted_stays_finished():
    run = train(out="run")
    shutil.rmtree(run.checkpoints_dir)
    run.weights_file.unlink()
    assert resume(run).status == "finished"
    with pytest.raises(regkit.UserError, match="No checkpoint is left"):
        run.load_model()


def test_a_stored_run_gets_its_missing_export_back():
    run = regkit.Run(shutil.copytree(FIXTURES / "format-1/finished", "run"))
    before = weights(run)
    run.weights_file.unlink()
    torch.testing.assert_close(weights(resume(run)), before, rtol=0, atol=0)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_an_extension_keeps_the_checkpoint_and_the_export_that_it_finished_on(has_checksums):
    keys = "scheduler=constant", "hooks.ema=true", "trainer.keep_last=1"
    run = train(*keys, "trainer.steps=7")
    exported = run.weights_file.read_bytes()
    if not has_checksums:
        record = run.read_record()
        del record["export"]
        write(run.dir / "run.json", json.dumps(record))
    resume(run, "trainer.steps=20")
    assert 7 in checkpoints.saved_steps(run.checkpoints_dir)
    assert (run.dir / "exports/step-00000007/model.safetensors").read_bytes() == exported
    assert_same_run(run, train(*keys))


@pytest.mark.parametrize("source", ["base", "base/model.safetensors", "base,checkpoint:16"])
@pytest.mark.parametrize("extension", [[], ["hooks.fault.at={30:SIGTERM}"]])
def test_a_lora_run_outlives_an_extension_of_its_base(source, extension):
    base = train("hooks.ema=true", out="base")
    lora = f"init=[{{_name_:pretrained,source:{source}}},{{_name_:lora,rank:2}}]"
    twin, run = train(lora), train(lora, "hooks.fault.at={10:SIGTERM}")
    before = run.load_model(10).state_dict()
    resume(base, "trainer.steps=40", *extension)
    torch.testing.assert_close(run.load_model(10).state_dict(), before, rtol=0, atol=0)
    assert_same_run(resume(run), twin)


def test_a_hook_may_rewrite_the_export_and_a_foreign_run_json_means_nothing():
    add_parts(
        """
        @regkit.Hook.register
        class Halves:
            def around_run(self, run):
                from safetensors.torch import load_file, save_file
                yield
                halved = {name: each / 2 for name, each in load_file(run.weights_file).items()}
                save_file(halved, run.weights_file)
        """
    )
    run = train("hooks.halves=true")
    assert run.load_model().head.bias.equal(weights(train())["head.bias"] / 2)
    write("theirs/run.json", '{"lr": 0.1}')
    shutil.copy(run.weights_file, "theirs/w.safetensors")
    assert train("init={_name_:pretrained,source:theirs/w.safetensors}").status == "finished"


def test_an_earlier_export_is_checked_too():
    run = resume(train(out="run"), "trainer.steps=22")
    zero_the_end(earlier := run.dir / "exports/step-00000020/model.safetensors")
    with pytest.raises(regkit.UserError, match=r"step-00000020/model\.safetensors does not match"):
        train("job=evaluate", f"job.source={earlier}")


def test_a_model_card_outlives_any_number_of_exports():
    run = train("init=lora")
    card = write(run.dir / "adapter/README.md", "my card")
    for steps in (21, 22, 22):
        run.weights_file.unlink()
        resume(run, f"trainer.steps={steps}")
        assert card.read_text() == "my card"


def test_a_later_export_leaves_what_the_user_has_added_or_edited():
    run = train(out="run")
    files = {"hf/config.json": "1", "hf/generation_config.json": "1", "hf/README.md": "card"}
    export(run, 30, files | {"hf/old-shard.safetensors": "30"})
    mine = {"hf/notes.txt": "mine", "hf/generation_config.json": "2", "hf/README.md": "my card"}
    for name, text in (mine | {"hf/model.safetensors": "mine too"}).items():
        write(run.dir / name, text)
    in_the_way = write(run.dir / "exports/step-00000030/hf/config.json", "mine")
    export(run, 40, files | {"hf/model.safetensors": "40"})
    assert Path(f"{in_the_way}.replaced-1").read_text() == "mine"
    found = {f"hf/{file.name}": file.read_text() for file in (run.dir / "hf").iterdir()}
    moved = {"hf/model.safetensors": "40", "hf/model.safetensors.replaced-1": "mine too"}
    assert found == files | mine | moved
    assert (run.dir / "exports/step-00000030/hf/generation_config.json").read_text() == "2"
    assert exports.damage(run) is None
    write(run.dir / "hf/config.json", "{")
    assert exports.damage(run) == "hf/config.json is not valid JSON"
    export(run, 40, files)
    assert exports.damage(run) is None

import json
import shutil
import struct
import sys
import zlib
from pathlib import Path

import numpy
import pytest
from PIL import Image
from support import assert_same_run, call, mistakes, resume, train, weights, write

import regkit
from regkit.components.images.folder import ImageFolder
from regkit.components.images.tiling import SplitImage
from regkit.registry.errors import UserError


def save(image, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def only(image, name="1.png", **options):
    save(image, f"one/a/{name}", **options)
    return (ImageFolder(Path("one"))[0][0] * 255).round().permute(1, 2, 0)


@pytest.fixture
def pets():
    draw = numpy.random.default_rng(0)
    for name, count in (("cat", 10), ("dog", 5)):
        for number in range(count):
            pixels = draw.integers(256, size=(20, 24 + number, 3), dtype="u1")
            save(Image.fromarray(pixels), f"pets/{name}/{number}.png")
    write(
        "exp.yaml",
        """
        data:
          train: {_name_: image-folder, root: pets, transform: {_name_: resize, size: 8}}
        model:
          _name_: cnn
          shape: {_from_: data.train.shape}
          outputs: {_from_: data.train.num_classes}
          channels: [2]
        task: classification
        trainer: {steps: 4, batch_size: 6, log_every: 2}
        """,
    )
    return Path("pets")


def palette():
    image = Image.new("P", (2, 2), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("RGBA", (2, 2), (255, 0, 0, 51)), "1.png", {}, [255, 204, 204]),
        (Image.new("LA", (2, 2), (0, 0)), "1.png", {}, [255] * 3),
        (Image.new("RGB", (2, 2)), "1.png", {"transparency": (0, 0, 0)}, [255] * 3),
        (palette(), "1.png", {}, [10, 20, 30]),
        (palette(), "1.png", {"transparency": 1}, [255] * 3),
        (Image.new("L", (2, 2), 70), "1.BMP", {}, [70] * 3),
        (Image.new("1", (2, 2), 1), "1.tif", {}, [255] * 3),
        (Image.new("CMYK", (2, 2), (255, 0, 0, 0)), "1.jpg", {}, [0, 255, 255]),
        *(
            (Image.new("I;16", (2, 2), 25700), f"1.{s}", {}, [100] * 3)
            for s in ("png", "tif", "pgm")
        ),
        (Image.new("F", (2, 2), 0.2), "1.tif", {}, [51] * 3),
    ],
)
def test_every_kind_of_file_becomes_rgb(image, name, options, colour):
    assert only(image, name, **options)[0, 0].tolist() == colour


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_a_photo_is_turned_upright(suffix):
    image, exif = Image.new("L", (32, 16)), Image.Exif()
    image.paste(255, (0, 0, 16, 16))
    exif[0x0112] = 6  # the left side is the top
    pixels = only(image, f"1.{suffix}", exif=exif)
    assert pixels.shape == (32, 16, 3)
    assert pixels[:15].min() > 240 > 15 > pixels[17:].max()


def test_stray_files_are_passed_over(pets):
    for name in (".DS_Store", "cat/Thumbs.db", "cat/._0.png", "__MACOSX/cat/0.png", "dog/LICENSE"):
        write(pets / name, "junk")
    save(Image.new("L", (2, 2)), pets / "dog/more/1.JPG")
    folder = ImageFolder(pets)
    assert (folder.classes, folder.labels.tolist()) == (["cat", "dog"], [0] * 10 + [1] * 6)


@pytest.mark.parametrize("name", ["1.HEIC", "1.jpg_large", "photo", "1.svg"])
@pytest.mark.parametrize("unlabelled", [False, True])
def test_an_image_of_another_kind_is_refused_unless_it_is_ignored(pets, name, unlabelled):
    picture = (pets / "dog/0.png").read_bytes()
    (pets / "dog" / name).write_bytes(b"<svg/>" if name == "1.svg" else picture)
    (pets / "dog/0.txt").write_text("a dog", "utf-16")
    with pytest.raises(regkit.UserError, match=f"{name} may be an image"):
        ImageFolder(pets, unlabelled=unlabelled)
    assert len(ImageFolder(pets, unlabelled=unlabelled, ignore=[name])) == 15


def test_each_class_is_split(pets):
    training, held_out = (ImageFolder(pets, split, 0.2) for split in ("train", "val"))
    assert held_out.labels.tolist() == [0, 0, 1]
    assert sorted(training.files + held_out.files) == ImageFolder(pets).files
    assert ImageFolder(pets, "val", 0.2, split_seed=1).files != held_out.files


def test_a_corrupt_image_is_named(pets):
    file = pets / "cat/3.png"
    file.write_bytes(file.read_bytes()[:400])
    with pytest.raises(UserError, match=r"cat/3\.png is not a readable image"):
        ImageFolder(pets)[3]
    file.write_text("<html>")
    with pytest.raises(UserError, match=r"cat/3\.png is not a readable image"):
        ImageFolder(pets)


def test_a_huge_image_is_refused_from_its_header(pets):
    raw = bytearray((pets / "cat/0.png").read_bytes())
    raw[16:24] = struct.pack(">II", 15000, 14000)
    raw[29:33] = struct.pack(">I", zlib.crc32(raw[12:29]))
    (pets / "cat/0.png").write_bytes(raw)
    limit = Image.MAX_IMAGE_PIXELS
    with pytest.raises(UserError, match=r"cat/0\.png .* 210 megapixels.*max_megapixels"):
        ImageFolder(pets)
    assert len(ImageFolder(pets, max_megapixels=250)) == 15
    assert limit == Image.MAX_IMAGE_PIXELS


def test_batches(pets):
    plain = ImageFolder(pets)
    with pytest.raises(UserError, match="_name_: resize"):
        plain.collate([plain[0], plain[1]])
    tiled = ImageFolder(pets, transform=SplitImage(24, 48))
    tiles, _ = tiled.collate([tiled[0], tiled[1]])
    assert (tiles.images.shape, tiles.rows.tolist()) == ((2, 5, 3, 24, 24), [0, 2])
    assert tiles.mask.tolist() == (tiles.images.flatten(2).sum(2) > 0).tolist()


def test_a_second_folder_has_to_number_its_classes_alike(pets):
    shutil.copytree(pets / "dog", "test/dog")
    test = "data.test={_name_:image-folder,root:test,transform:{_name_:resize,size:8}}"
    with pytest.raises(UserError, match=r"_from_: data\.train\.classes"):
        train(test)
    keys = test, "data.test.classes={_from_:data.train.classes}"
    with pytest.raises(UserError, match=r"holds samples of data\.train"):
        train(*keys)
    run = train(*keys, "data.may_overlap=true")
    assert json.loads((run.dir / "classes.json").read_text())["classes"] == ["cat", "dog"]
    assert set(ImageFolder(Path("test"), classes=["cat", "dog"]).labels) == {1}


def test_check_sees_mistakes(pets):
    shutil.copytree(pets, "splits/train")
    assert "look like splits" in mistakes("data.train.root=splits")["data.train"]
    assert "in no class" in mistakes("data.train.root=pets/cat")["data.train"]
    for transform, message in {
        "{_name_:split-image,max_size:1500}": "such as 1456",
        "{_name_:clip,scale:[1,0.5]}": "Write [0.5, 1.0]",
        "{_name_:normalise,mean:[0,0,0],std:[1,1]}": "differ in length",
        "{_name_:bounded-resize,min_size:9,max_size:8}": "Swap them",
    }.items():
        assert message in mistakes(f"data.train.transform={transform}")["data.train.transform"]


@pytest.mark.parametrize(
    "transform",
    [
        "{_name_:bounded-resize,max_size:64,train:true},flip,{_name_:document-noise,elastic:1},"
        "{_name_:clip,size:16,train:true,mean:0,std:1}",
        "{_name_:'albumentations:Compose',transforms:[{_name_:'albumentations:GaussNoise'},"
        "{_target_:albumentations.HorizontalFlip}]},{_name_:'albumentations:Rotate'}",
    ],
    ids=["built-in", "albumentations"],
)
def test_workers_and_stops_leave_augmentation_the_same(pets, transform):
    chain = f"data.train.transform=[{transform},{{_name_:resize,size:8}}]"
    unbroken = train(chain)
    stopped = train(chain, "trainer.steps=2", "trainer.workers=2")
    assert_same_run(resume(stopped, "trainer.steps=4"), unbroken)
    assert not weights(unbroken)["head.weight"].equal(weights(train())["head.weight"])


def test_looking_at_parts_needs_no_extra(pets):
    script = """
        import sys
        sys.modules.update(PIL=None, cv2=None)
        import regkit
        from regkit.cli import main

        for name in regkit.Transform.registered_names():
            regkit.Transform.get_value_from_registry(name)
        sys.argv[1:] = ["check", "exp.yaml"]
        main()
        """
    output = call([sys.executable, write("bare.py", script)], expect=2)
    assert "needs PIL, from the extra 'vision': pip install" in output


def test_a_function_named_by_its_module_path_gets_the_picture(pets):
    run = train("data.train.transform=['PIL.ImageOps:grayscale',{_name_:resize,size:[8,6]}]")
    assert run.read_record()["from_data"]["data.train.shape"] == [1, 8, 6]


def test_image_finetune_trains_only_a_new_head(pets):
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], num_labels=7)
    backbone = transformers.ResNetForImageClassification(config)
    backbone.save_pretrained("tiny")
    small = ["model.source=./tiny", "vars.size=16", "trainer={epochs:1,batch_size:4}"]
    tuned = weights(regkit.run("image_finetune", ["vars.root=pets", *small]))
    changed = {name for name, old in backbone.state_dict().items() if not old.equal(tuned[name])}
    assert changed == {"classifier.1.weight", "classifier.1.bias"}
    assert tuned["classifier.1.bias"].shape == (2,)
    assert tuned["classifier.1.bias"].any()

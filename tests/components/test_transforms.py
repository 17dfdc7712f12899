import dataclasses
import random

import numpy
import pytest
import torch
from PIL import Image, ImageDraw

import regkit
from regkit.components.images.compose import Compose
from regkit.components.images.document_noise import DocumentNoise
from regkit.registry.errors import UserError

make = regkit.Transform.load
EFFECTS = [field.name for field in dataclasses.fields(DocumentNoise)]
CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}


@pytest.fixture(autouse=True)
def _seeded():
    random.seed(0)


def photo(width, height):
    pixels = numpy.random.default_rng(0).integers(256, size=(height, width, 3), dtype="u1")
    return Image.fromarray(pixels)


def only(effect):
    return DocumentNoise(**{name: float(name == effect) for name in EFFECTS})


@pytest.mark.parametrize(
    ("preset", "processor", "options"),
    [
        ("clip", "CLIP", {}),
        ("vit", "ViT", {"resample": Image.BICUBIC, **CLIP}),
        ("siglip", "Siglip", {"resample": Image.BILINEAR}),
        ("imagenet", "ConvNext", {"size": {"shortest_edge": 224}, **IMAGENET}),
    ],
)
def test_presets_match_transformers(preset, processor, options):
    import transformers

    theirs = getattr(transformers, f"{processor}ImageProcessorPil")(**options)
    for size in ((640, 427), (301, 500), (224, 224), (31, 17)):
        expected = theirs(photo(*size), return_tensors="pt")["pixel_values"][0]
        torch.testing.assert_close(make(preset)(photo(*size)), expected, rtol=0, atol=1e-5)


def test_a_training_preset_keeps_most_of_the_picture():
    ramp = numpy.arange(256, dtype="u1")
    image = Image.fromarray(
        numpy.dstack([*numpy.meshgrid(ramp, ramp), numpy.zeros((256, 256), "u1")])
    )
    preset = make("vit", size=256, train=True, mean=0, std=1)
    spans = [crop.amax((1, 2)) - crop.amin((1, 2)) for crop in map(preset, [image] * 30)]
    areas = [float(span[0] * span[1]) for span in spans]
    assert 0.89 < min(areas) < 0.93 < max(areas) <= 1


def test_sizes():
    image = photo(60, 30)
    assert make("resize", size=(10, 20))(image).size == (20, 10)
    assert make("resize", size=10, keep_ratio=True)(image).size == (20, 10)
    assert make("random-resized-crop", size=(4, 6), scale=(1, 1))(photo(90, 1)).size == (6, 4)
    assert make("bounded-resize", max_size=40)(image).size == (40, 20)
    assert make("bounded-resize", max_size=200)(image).size == (60, 30)
    assert make("bounded-resize", max_size=200, min_size=45)(image).size == (90, 45)
    grown = make("bounded-resize", max_size=100, train=True)
    widths = {grown(image).width for _ in range(40)}
    assert 60 <= min(widths) < 70 < max(widths) == 100


def test_tensors_stay_tensors():
    digit = torch.arange(6.0).view(1, 2, 3) / 5
    assert make("flip", p=1)(digit).equal(digit.flip(2))
    assert make("flip", p=0)(digit).equal(digit)
    assert make("to-rgb")(digit).allclose(digit.expand(3, 2, 3))
    normalized = make("normalize", mean=0.5, std=0.25)(digit)
    assert normalized[0, 0, 0] == -2
    with pytest.raises(UserError, match="Put normalize"):
        make("resize", size=4)(normalized)
    with pytest.raises(UserError, match="to-rgb"):
        make("normalize", mean=(0, 0, 0), std=1)(digit)


@pytest.mark.parametrize(
    ("size", "rows", "cols"),
    [
        *(((365, 364), 2, 2), ((1000, 500), 2, 3), ((1300, 400), 2, 4), ((4000, 3000), 3, 4)),
        *(((500, 1000), 3, 2), ((3000, 1), 1, 4), ((364, 364), 0, 0), ((20, 300), 0, 0)),
    ],
)
def test_split_image_counts(size, rows, cols):
    tiles = make("split-image", tile=364, max_size=1456)(Image.new("L", size))
    assert (tiles.rows, tiles.cols) == (rows, cols)
    assert [image.size for image in tiles.images] == [(364, 364)] * (rows * cols + 1)


def test_tiles_come_row_by_row_and_go_through_later_transforms():
    image = photo(24, 16)
    tiles = Compose([make("split-image", tile=8, max_size=32), make("to-tensor")])(image)
    rows = [torch.cat(tiles.images[start : start + 3], 2) for start in (0, 3)]
    assert torch.cat(rows, 1).equal(make("to-tensor")(image))
    assert tiles.images[6].equal(make("to-tensor")(image.resize((8, 8), Image.LANCZOS)))
    drawn = make("split-image", tile=8, max_size=32, train=True)
    assert {drawn(image).cols for _ in range(40)} == {0, 2, 3, 4}


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("effect", EFFECTS)
def test_each_effect_changes_a_page_and_leaves_it_one(effect, mode):
    page = Image.new(mode, (160, 120), "#eeeeee")
    ImageDraw.Draw(page).multiline_text((20, 20), "The quick brown fox\n" * 5, "black")
    assert only(None)(page) == page
    noisy = only(effect)(page)
    assert (noisy.size, noisy.mode) == (page.size, mode)
    assert noisy != page
    assert abs(numpy.mean(noisy) - numpy.mean(page)) < 60
    assert only(effect)(Image.new(mode, (1, 1))).size == (1, 1)


@pytest.mark.parametrize("effect", ["shear", "shift_scale_rotate", "elastic"])
def test_borders_fill_white(effect):
    assert numpy.min(only(effect)(Image.new("RGB", (200, 200), "white"))) == 255
    assert numpy.max(only(effect)(Image.new("RGB", (200, 200), "black"))) > 100


def test_albumentations_members_draw_independently():
    import albumentations

    flips = albumentations.Compose([albumentations.HorizontalFlip(), albumentations.VerticalFlip()])
    both, digit = Compose([flips]), torch.arange(4.0).view(1, 2, 2)
    assert {both(digit)[0, 0, 0].item() for _ in range(40)} == {0, 1, 2, 3}

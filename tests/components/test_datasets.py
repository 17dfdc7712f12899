import collections
import functools
import gzip
import hashlib
import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy
import pytest
import safetensors.numpy
import torch
from support import mistakes, write

import regkit
from regkit.components.datasets.mnist import FashionMnist
from regkit.runtime.collate import collate

load = regkit.Dataset.load


def test_text_windows_and_splits():
    write("a.txt", "abcdefghij" * 2)
    Path("b.txt").write_bytes("\ufeffé\r\n".encode() + b"klmnopqr")
    train, val = (
        load("text", path=["a.txt", "b.txt"], context=4, split=split, val_fraction=0.33)
        for split in ("train", "val")
    )
    assert (len(train), len(val), train.vocab_size) == (16, 2, 20)
    assert [train.decode(each) for each in train[15]] == ["fghi", "ghij"]
    assert [val.decode(each) for each in val[0]] == ["é\nkl", "\nklm"]
    assert val.decode(val[1][0]) == "mnop"
    with pytest.raises(regkit.UserError, match="lacks 'z'"):
        train.encode("az")


def test_text_by_byte_and_in_another_encoding():
    Path("a.txt").write_bytes("one\ncafé olé".encode("cp1252"))
    assert load("text", path="a.txt", context=8, split="all", unit="byte")[0][0][-1] == 0xE9
    with pytest.raises(regkit.UserError, match=r"Line 2 of a\.txt is not utf-8"):
        load("text", path="a.txt")
    assert "é" in load("text", path="a.txt", context=2, encoding="cp1252").vocabulary


def test_two_texts_must_share_a_vocabulary():
    write("a.txt", "abc" * 20)
    write("b.txt", "bc" * 20)
    config = {
        "data": {
            s: {"_name_": "text", "path": p, "context": 4, "split": "all"}
            for s, p in (("train", "a.txt"), ("val", "b.txt"))
        },
        "model": {"_name_": "gpt", "vocab_size": 3, "width": 8, "layers": 1},
        "task": "causal-lm",
        "trainer": {"steps": 1},
    }
    with pytest.raises(regkit.UserError, match="numbers its characters differently"):
        regkit.run(config)
    assert regkit.run(config, ["data.val.vocabulary={_from_:data.train.vocabulary}"]).step == 1


def test_splits_that_would_overlap_are_refused():
    found = mistakes("data.train.val_size=0", source="fashion_mlp")
    assert "overlap" in found["data.val.val_size"]


@pytest.mark.parametrize("form", ["npy", "npz", "safetensors"])
def test_arrays(form):
    x, y = numpy.arange(40.0).reshape(20, 2), numpy.arange(20, dtype="i4") % 3
    numpy.save("x.npy", x), numpy.save("y.npy", y), numpy.savez("d.npz", y=y, x=x)
    safetensors.numpy.save_file({"labels": y, "x": x}, "d.safetensors")
    path = ["x.npy", "y.npy"] if form == "npy" else f"d.{form}"
    dataset = load("arrays", path=path)
    inputs, labels = collate(dataset.__getitems__([4, 1]))
    assert (inputs.tolist(), labels.tolist()) == ([[8, 9], [2, 3]], [1, 1])
    assert (inputs.dtype, labels.dtype) == (torch.float32, torch.int64)
    assert (dataset.num_classes, dataset.num_features, len(dataset)) == (3, 2, 20)
    assert next(iter(torch.utils.data.DataLoader(dataset, 2)))[0].tolist() == [[0, 1], [2, 3]]
    parts = [
        {int(row[0]) for row, _ in load("arrays", path=path, split=s)} for s in ("train", "val")
    ]
    assert (len(parts[0]), len(parts[1]), len(parts[0] | parts[1])) == (18, 2, 20)


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"a": [1], "b": [1]}, r"keys=\[a,b\]"),
        ({"x": [1, 2], "y": [1]}, "'x' has 2, 'y' has 1"),
        ({"x": [1], "y": ["cat"]}, "not rows of numbers"),
        ({"x": numpy.array([{}])}, "does not hold arrays of numbers"),
    ],
)
def test_bad_arrays(arrays, words):
    numpy.savez("d.npz", **arrays)
    with pytest.raises(regkit.UserError, match=words):
        load("arrays", path="d.npz")


def test_transforms_apply_in_order_and_leave_the_data_alone():
    numpy.savez("d.npz", x=numpy.ones((3, 1), "f4"), y=[0, 1, 2])
    dataset = load("arrays", path="d.npz", transform=[lambda x: x.add_(1), lambda x: x * 3])
    assert [float(dataset[2][0]) for _ in range(2)] == [6, 6]


def test_mixture_follows_the_weights_and_holds_every_sample():
    mixed = load("mixture", datasets=[list("abcdef"), list("xy")], weights=[1, 2])
    counts = collections.Counter(mixed[index] for index in range(len(mixed)))
    assert counts == dict.fromkeys("abcdef", 1) | dict.fromkeys("xy", 6)


def test_mixture_compares_vocabularies_that_are_lists():
    def words(*vocabulary):
        return type("Words", (list,), {"vocabulary": list(vocabulary)})([0, 1])

    assert load("mixture", datasets=[words("a", "b"), words("a", "b")]).vocabulary == ["a", "b"]
    with pytest.raises(regkit.UserError, match="different vocabularies"):
        load("mixture", datasets=[words("a", "b"), words("b", "a")])


@pytest.fixture
def idx_files():
    files = {}
    for prefix, count in (("train", 6), ("t10k", 2)):
        images = numpy.full((count, 28, 28), 255, "u1")
        for name, array in (
            ("images-idx3", images),
            ("labels-idx1", numpy.arange(count, dtype="u1")),
        ):
            header = bytes([0, 0, 8, array.ndim]) + numpy.array(array.shape, ">u4").tobytes()
            files[f"{prefix}-{name}-ubyte"] = gzip.compress(header + array.tobytes())
    Path("idx").mkdir()
    for name, content in files.items():
        Path("idx", f"{name}.gz").write_bytes(content)
    return files


@pytest.mark.parametrize("name", ["mnist", "fashion-mnist"])
def test_idx_files_from_a_root(idx_files, name):
    parts = [load(name, root="idx", split=s, val_size=2) for s in ("train", "val", "test")]
    assert [part.labels.tolist() for part in parts] == [[0, 1, 2, 3], [4, 5], [0, 1]]
    assert torch.equal(parts[0][0][0], torch.ones(1, 28, 28))
    Path("idx/t10k-images-idx3-ubyte.gz").write_bytes(idx_files["t10k-images-idx3-ubyte"][:20])
    with pytest.raises(regkit.UserError, match="not a whole IDX file"):
        load(name, root="idx", split="test")
    assert "has no train-images" in mistakes("vars.root=.", source="fashion_mlp")["data.train"]


def test_a_download_is_checked_atomic_and_made_once(idx_files, monkeypatch):
    requests = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *arguments):
            requests.append(self.path)

    server = http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory="idx"))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    url = f"http://127.0.0.1:{server.server_port}"
    try:
        with pytest.raises(regkit.UserError, match="has the md5 checksum"):
            FashionMnist(url=url)
        assert [f.suffix for f in Path("cache/FashionMNIST").iterdir()] in ([], [".lock"])
        sums = {name: hashlib.md5(content).hexdigest() for name, content in idx_files.items()}
        monkeypatch.setattr(FashionMnist, "CHECKSUMS", sums)
        requests.clear()
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda _: len(FashionMnist(url=url)), range(3))) == [6] * 3
        assert len(requests) == 2
        with pytest.raises(regkit.UserError, match=r"404.*Set root"):
            FashionMnist(split="test", url=f"{url}/nothing")
    finally:
        server.shutdown()
        server.server_close()


@dataclass(frozen=True)
class Sample:
    pixels: torch.Tensor
    name: str
    extra: object = None


def test_collate_keeps_the_structure():
    batch = collate(
        [
            {"s": Sample(torch.ones(2), name), "t": (n, 0.5, numpy.ones(1))}
            for n, name in enumerate("ab")
        ]
    )
    assert (batch["s"].pixels.shape, batch["s"].name, batch["s"].extra) == (
        (2, 2),
        ["a", "b"],
        None,
    )
    assert [each.tolist() for each in batch["t"]] == [[0, 1], [0.5, 0.5], [[1], [1]]]
    with pytest.raises(regkit.UserError, match=r"\(1,\), \(2,\).*collate"):
        collate([torch.ones(1), torch.ones(2)])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_is_the_same_wherever_its_blocks_end(encoding, monkeypatch):
    monkeypatch.setattr("regkit.components.datasets.decoding._BLOCK_BYTES", 3)
    Path("a.txt").write_bytes(("é\r\n🌧x\r\r\nab" * 4 + "\r").encode(encoding))
    options = {"path": Path("a.txt"), "context": 2, "val_fraction": 0.3}
    parts = [regkit.Dataset.load("text", split=split, **options) for split in ("train", "val")]
    assert "".join(part.decode(part.tokens) for part in parts) == "é\n🌧x\r\nab" * 4 + "\r"

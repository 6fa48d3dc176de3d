"""`embank import`, on files that pandas, PyArrow, NumPy and safetensors wrote."""

import gzip
import json
import os
import pty
import subprocess

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from servers import PROGRAM, run

IDS = [0, -1, -2, -3, 2**53 + 1, -(2**63), 2**63 - 1]
ROWS = np.arange(21.0).reshape(7, 3) / 4


@pytest.fixture
def node(serve, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return serve(dimension=3, shards=2, optimizer={"type": "adagrad"}, caches={"memory": {"rows": 4}})


def bring(node, *arguments):
    return run("import", "t", *arguments, "--url", node.url)


def assert_imports(node, arguments, ids, rows):
    done, table = bring(node, *arguments, "--json"), node.connect()
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"] == len(table) == len(ids)
    assert table.lookup(ids, missing="error").tobytes() == np.float32(rows).tobytes()
    table.delete(ids)


def random_ids(random, count):
    kind = np.iinfo(random.choice(["int16", "int32", "int64", "uint8", "uint32", "uint64"]))
    ids = random.integers(kind.min, min(kind.max, 2**63 - 1), count, endpoint=True)
    return random.permutation(np.unique(ids)).astype(kind.dtype)


def random_rows(random, count):
    return random.normal(size=(count, 3)).astype(random.choice(["float16", "float32", "float64"]))


def test_parquet_in_any_encoding(node):
    random = np.random.default_rng(0)
    for _ in range(50):
        ids = random_ids(random, random.choice([0, 1, 40, 3000]))
        rows = random_rows(random, len(ids))
        element = pa.field("item", pa.from_numpy_dtype(rows.dtype), nullable=random.random() < 0.5)
        kind = random.choice([pa.list_(element), pa.large_list(element), pa.list_(element, 3)])
        values = pa.FixedSizeListArray.from_arrays(rows.ravel(), 3).cast(kind)
        table = pa.table({"title": ids.astype(str), "values": values, "ids": ids})
        if random.random() < 0.3:
            table = table.cast(pa.schema([field.with_nullable(False) for field in table.schema]))
        split = random.random() < 0.3
        pq.write_table(
            table,
            "rows.parquet",
            compression=random.choice(["snappy", "zstd", "gzip", "lz4", "none"]),
            row_group_size=int(random.choice([17, 1000, 1 << 20])),
            data_page_size=int(random.choice([64, 1 << 20])),
            write_batch_size=int(random.choice([7, 1024])),
            data_page_version=str(random.choice(["1.0", "2.0"])),
            use_dictionary=not split and random.random() < 0.7,
            use_byte_stream_split=["values.list.element"] if split else False,
            use_compliant_nested_type=random.random() < 0.7,
            write_page_checksum=random.random() < 0.5,
        )
        assert_imports(node, ["rows.parquet"], ids, rows)


def test_npy_and_safetensors_in_any_layout(node):
    random = np.random.default_rng(0)
    for _ in range(25):
        ids = random_ids(random, random.choice([0, 1, 40, 30_000], p=[0.2, 0.2, 0.5, 0.1]))
        rows = random_rows(random, len(ids))
        safetensors.numpy.save_file({"ids": ids, "values": rows, "other": np.int8([1])}, "rows.safetensors")
        assert_imports(node, ["rows.safetensors"], ids, rows)
        for name, array in {"ids.npy": ids, "rows.npy": rows}.items():
            array = array.astype(
                array.dtype.newbyteorder(random.choice(["<", ">"])), order=random.choice(["C", "F"])
            )
            with open(name, "wb") as file:
                np.lib.format.write_array(file, array, (int(random.integers(1, 4)), 0))
        if random.random() < 0.5:
            assert_imports(node, ["rows.npy", "--ids-file", "ids.npy"], ids, rows)
        else:
            assert_imports(node, ["rows.npy"], np.arange(len(ids)), rows)


def test_other_names_and_several_files(node):
    frame = pd.DataFrame({"film.id": IDS, "my vector": list(ROWS)})
    names = ["--ids", "film.id", "--values", "my vector"]
    frame.set_index("film.id").to_parquet("indexed.parquet")
    assert_imports(node, ["indexed.parquet", *names], IDS, ROWS)
    assert_imports(node, ["indexed.parquet", "--tensor", "my vector"], range(7), ROWS)
    for ids in (range(1, 8), range(30, -40, -10)):
        pd.DataFrame({"values": list(ROWS)}, pd.RangeIndex(ids, name="user")).to_parquet("range.parquet")
        assert_imports(node, ["range.parquet", "--ids", "user"], ids, ROWS)
    for part, rows in enumerate([slice(0, 2), slice(2, 7)]):
        frame[rows].to_parquet(f"part-{part}")
    assert_imports(node, ["part-0", "part-1", *names], IDS, ROWS)
    pq.write_table(pa.table({"ids": IDS, "features": [{"size": 3, "values": row} for row in ROWS]}), "spark")
    assert_imports(node, ["spark", "--values", "features.values"], IDS, ROWS)
    safetensors.torch.save_file(
        {"wte.weight": torch.tensor(ROWS).bfloat16()}, "model.safetensors", {"format": "pt"}
    )
    assert_imports(node, ["model.safetensors", "--tensor", "wte.weight"], range(7), ROWS)


def test_a_fault_names_its_place_and_nothing_is_written(node, tmp_path):
    def parquet(ids=IDS, at=None, row=None, **columns):
        rows = [row if number == at else list(given) for number, given in enumerate(ROWS)]
        pq.write_table(pa.table({"ids": ids, "values": rows, **columns}), "f", row_group_size=3)

    def tensors(**arrays):
        safetensors.numpy.save_file({"ids": np.array(IDS), "values": ROWS, **arrays}, "f")

    def npy(array, write=np.save):
        with file.open("wb") as opened:
            write(opened, array)

    def cut(write):
        write()
        file.write_bytes(file.read_bytes()[:-9])

    file, with_null = tmp_path / "f", [*IDS[:5], None, 9]
    for write, flags, message in [
        (lambda: parquet(with_null), [], 'f: "ids": row 5 is null'),
        (lambda: pd.DataFrame({"ids": with_null, "values": list(ROWS)}).to_parquet("f"), [], "row 5 is null"),
        (lambda: parquet(at=4), [], 'f: "values": row 4 is null'),
        (lambda: parquet(at=4, row=[1.0, None, 2.0]), [], "row 4 has a null at position 1"),
        (lambda: parquet(at=6, row=[]), [], "row 6 has 0 numbers, but must have 3"),
        (lambda: parquet(values=[[0.0] * size for size in (3, 3, 3, 4, 2, 3, 3)]), [], "row 3 has 4 numbers"),
        (lambda: parquet(at=6, row=[0, 0, np.nan]), [], "row 6, position 2: NaN"),
        (lambda: parquet(at=1, row=[1e39, 0, 0]), [], "row 1, position 0: inf is too large"),
        (
            lambda: parquet([1, 2, 3, 4, 5, 2, 7]),
            [],
            "id 2 is repeated: it is in row 1 of f and in row 5 of f",
        ),
        (parquet, ["f"], "is repeated: it is in row 5 of f and in row 5 of f"),
        (lambda: parquet(np.array(IDS).view("uint64")), [], "row 1 has the id 18446744073709551615"),
        (lambda: parquet(np.float64(IDS)), [], "DOUBLE, but ids must be integers"),
        (lambda: parquet(list("abcdefg")), [], "String, but ids must be integers"),
        (lambda: parquet(np.arange(7).astype("datetime64[ns]")), [], "but ids must be integers"),
        (lambda: parquet(values=ROWS[:, None].tolist()), [], "must be a list of 3 floats"),
        (lambda: parquet(values=[str(row) for row in ROWS]), [], "String, but must be a list of 3 floats"),
        (parquet, ["--values", "vector"], 'f has no "vector", but has "ids", "values"'),
        (parquet, ["--state"], 'f has no "state"'),
        (lambda: cut(parquet), [], "f: the Parquet file can't be read"),
        (lambda: tensors(values=ROWS.T.copy()), [], "shape [3, 7], but must have [rows, 3]"),
        (lambda: tensors(ids=np.arange(6)), [], '"ids" has 6 rows, but f: "values" has 7'),
        (lambda: tensors(values=np.int8(ROWS)), [], "rows must be floats"),
        (lambda: tensors(state=ROWS + np.inf), ["--state"], '"state": row 0, position 0: inf'),
        (lambda: tensors(state=-ROWS), ["--state"], "row 0, position 1: no training gives -0.25"),
        (lambda: cut(tensors), [], "cut short"),
        (lambda: cut(lambda: npy(ROWS)), [], "cut short"),
        (lambda: npy(np.zeros(3, [("a", "f4", 3)])), [], "structured array"),
        (lambda: npy(ROWS.astype(object)), [], "Python objects"),
        (lambda: npy(ROWS, np.savez), [], "zip file"),
        (lambda: npy(ROWS, np.savetxt), [], "it is not safetensors, Parquet or .npy"),
        (lambda: file.write_bytes(b"\x93NUMPY\1\0\xa0\x0f" + b"[" * 4000), [], "structured array"),
        (lambda: file.write_bytes(gzip.compress(b"PAR1")), [], "gzipped"),
        (lambda: file.write_text("version https://git-lfs.github.com/spec/v1\n"), [], "Git LFS pointer"),
        (lambda: file.write_text(""), [], "it is empty"),
        (file.unlink, [], "No such file"),
        (file.mkdir, [], "it is a folder"),
    ]:
        write()
        done = bring(node, "f", *flags)
        assert (done.returncode, done.stdout) == (1, ""), message
        assert message in done.stderr
    assert len(node.connect()) == 0


@pytest.mark.parametrize("durability", ["journal", "checkpoint"])
def test_an_import_replaces_cached_rows_and_survives_a_crash(serve, tmp_path, durability):
    node = serve(dimension=3, durability=durability, optimizer={"type": "adagrad", "learningRate": 1})
    node.connect().update([0, 100], np.ones((2, 3)))
    np.save(tmp_path / "rows.npy", ROWS)
    assert bring(node, tmp_path / "rows.npy").stdout.startswith("imported 7 rows into t")
    assert np.array_equal(node.connect().lookup(range(7)), ROWS)
    table = node.kill().start().wait_until_ready().connect()
    # A first step of Adagrad moves by the learning rate, so the old state is gone.
    table.update([0], np.ones((1, 3)))
    assert (len(table), table.lookup([0, 1]).tolist()) == (8, [list(ROWS[0] - 1), list(ROWS[1])])


def test_a_terminal_gets_a_progress_bar(node):
    np.save("rows.npy", ROWS)
    screen, terminal = pty.openpty()
    command = [PROGRAM, "import", "t", "rows.npy", "--url", node.url]
    subprocess.run(command, stderr=terminal, env={"TERM": "xterm"}, check=True, timeout=60)
    os.close(terminal)
    assert b"/7 rows" in os.read(screen, 1 << 16)
    os.close(screen)
    assert bring(node, "rows.npy").stderr == ""


def test_a_float16_table_rounds_and_refuses_what_it_cannot_hold(serve, tmp_path):
    node, path = serve(dimension=3, dtype="float16"), tmp_path / "rows.npy"
    np.save(path, ROWS / 3)
    assert_imports(node, [path], range(7), np.float16(ROWS / 3))
    np.save(path, ROWS * 16_000)
    assert "row 5, position 2: 68000 is too large" in bring(node, path).stderr

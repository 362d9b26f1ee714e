"""Everything that people pass as `data` gives the right batch, or says what to do."""

import collections
import importlib

import jax
import numpy as np
import pytest

import podyard
from podyard_executor.worker.data.batches import Batches

X, Y = np.arange(30.0).reshape(10, 3), np.arange(10) * 2
COLUMNS = {"x": X.tolist(), "y": Y.tolist()}
Pair = collections.namedtuple("Pair", "x y")
# These are imported by the tests that use them, since each takes a while.
library = importlib.import_module


class TorchStyle:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return collections.UserDict(x=X[index], y=int(Y[index]))


def batches_of(data, **options):
    program = podyard.Step(init=None, step=None, data=data, batch_size=4, shuffle=False, **options)
    return Batches(program, 0)


def hugging_face():
    return library("datasets").Dataset.from_dict(COLUMNS)


def grain():
    return library("grain").MapDataset.source(TorchStyle())


TABLES = {
    "dict of arrays": lambda: {"x": X, "y": jax.numpy.asarray(Y)},
    "dict of lists": lambda: COLUMNS,
    "dict by index": lambda: {i: {"x": X[i], "y": Y[i]} for i in range(10)},
    "JSON rows": lambda: [{"x": x.tolist(), "y": int(y)} for x, y in zip(X, Y, strict=True)],
    "records": lambda: np.array([*zip(X, Y, strict=True)], [("x", ">f8", 3), ("y", "i8")]),
    "class": TorchStyle,
    "grain": grain,
    "pandas": lambda: library("pandas").DataFrame(COLUMNS, index=range(9, -1, -1)),
    "pandas of Arrow": lambda: library("pyarrow").table(COLUMNS).to_pandas(),
    "polars": lambda: library("polars").DataFrame(COLUMNS),
    "Arrow": lambda: library("pyarrow").table(COLUMNS),
    "Arrow batch": lambda: library("pyarrow").record_batch(COLUMNS),
    "Hugging Face": hugging_face,
    "Hugging Face as NumPy": lambda: hugging_face().with_format("numpy"),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_read_by_row(name):
    batch = batches_of(TABLES[name]()).read(1, range(4))
    assert {key: (value.dtype, value.tolist()) for key, value in batch.items()} == {
        "x": (np.float32, X[4:8].tolist()),
        "y": (np.int32, [8, 10, 12, 14]),
    }


@pytest.mark.parametrize("data", [(X, Y), Pair(X, Y), (X, Y.tolist()), (*zip(X, Y, strict=True),)])
def test_pairs_stay_pairs(data):
    x, y = batches_of(data).read(1, range(4))
    assert (x.tolist(), y.tolist()) == (X[4:8].tolist(), [8, 10, 12, 14])


@pytest.mark.parametrize(
    "column",
    [
        lambda: library("pandas").Series(Y, index=range(9, -1, -1)),
        lambda: library("polars").Series(Y),
        lambda: library("pyarrow").chunked_array([Y[:5], Y[5:]]),
        lambda: tuple(Y),
    ],
)
def test_a_column_is_read_by_position(column):
    assert batches_of(column()).read(1, range(4)).tolist() == [8, 10, 12, 14]


REFUSED = {
    "which a generator lacks; pass the dataset behind it": lambda: (x for x in X),
    "which a IterableDataset lacks": lambda: hugging_face().to_iterable_dataset(),
    "not name them": lambda: "train.csv",
    "a row for every sample": lambda: (X, Y[:9]),
    "'classes'. must have a row for each sample": lambda: {"x": X, "classes": 3},
    "may be columns or samples": lambda: (X, X),
    "is filtered": lambda: grain().filter(lambda row: row["y"] != 18).map(dict),
    "leave out .batch": lambda: grain().batch(2).repeat(),
    "pass one, as in": lambda: library("datasets").DatasetDict(train=hugging_face()),
    "is a table": lambda: hugging_face().with_format("pandas"),
    "more than one column": lambda: library("pandas").DataFrame(X, columns=["a", "a", "b"]),
    r"in \['text'\]; leave that out": lambda: hugging_face().add_column("text", ["a"] * 10),
    "column named 'y'": lambda: library("pyarrow").table([Y, -Y], names=["y", "y"]),
    r"1\['y'\] is missing": lambda: library("pandas").DataFrame({"y": [1, None]}, dtype="Int64"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_has_no_right_batches_is_refused(message):
    with pytest.raises(podyard.InvalidInput, match=message):
        batches_of(REFUSED[message]()).read(0, range(4))


def test_a_list_that_looks_like_columns_is_warned_of():
    assert "a list of only 2 samples" in batches_of([X, X]).warnings()["columns"]
    assert not batches_of(list(X)).warnings()

import numpy as np
import pytest

from podyard import InvalidInput
from podyard_executor.worker.forms.map.aggregates import Column, RecordFormat, Totals


def aggregate(kind, *partitions):
    columns = [Column("n", kind, (), partitions[0].dtype)]
    totals = Totals(columns)
    for rows in partitions:
        totals.add(RecordFormat(columns, 2).from_outputs([rows], range(len(rows)))[0])
    return int(totals.results()[0])


def test_integers_are_exact_up_to_64_bits_and_refused_past_them():
    large = np.array([2**62])
    assert aggregate("sum", large, large - 1) == 2**63 - 1
    assert aggregate("max", large, large) == 2**62
    for kind, *partitions in [
        ("sum", large, large),
        ("average", large.repeat(2)),
        ("max", np.array([2**63], np.uint64)),
    ]:
        with pytest.raises(InvalidInput, match="does not fit int64"):
            aggregate(kind, *partitions)

from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leaf_jax.data.sources.table import Row
from leaf_jax.data.sources.times import parse_times
from leaf_jax.errors import LeafError


def parse_texts(*texts):
    return parse_times([Row("line", {"time": text}) for text in texts], "time")


@given(
    st.datetimes(datetime(2001, 1, 1), datetime(2060, 1, 1)),
    st.sampled_from(
        [
            "%Y/%m/%d %H:%M",
            "%d.%m.%Y %H:%M",
            "%b %d, %Y %I:%M %p",
            "%Y年%m月%d日 %H时%M分",
            "%Y%m%d_%H%M",
            "%Y:%m:%d %H:%M:00",
        ]
    ),
)
def test_time_formats(time, time_format):
    assert parse_texts(time.strftime(time_format)) == [time.replace(second=0, microsecond=0)]


@pytest.mark.parametrize("text", ["01/02/2024 08:00", "24/05/13 08:00", "08:00", "May 3", "2024-02-30 08:00", "7", "?"])
def test_ambiguous_times_are_refused(text):
    with pytest.raises(LeafError, match="Write times as"):
        parse_texts(text)

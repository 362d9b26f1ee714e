from urllib.parse import quote

import pytest

from podyard_executor.job.masking import masked

SECRET = "pa\\ss wörd/123"


@pytest.mark.parametrize("quoted", [SECRET, repr(SECRET)[1:-1], quote(SECRET)])
def test_a_secret_is_masked_as_errors_quote_it(quoted):
    assert masked(f"bad {quoted} on cpu", {"KEY": SECRET, "ON": "cpu"}) == "bad $KEY on cpu"

from urllib.parse import quote

import pytest

from podyard_shared.masking import StreamMasker, masked

SECRET = "pa\\ss wörd/123"


@pytest.mark.parametrize("quoted", [SECRET, repr(SECRET)[1:-1], quote(SECRET)])
def test_a_secret_is_masked_as_errors_quote_it(quoted):
    assert masked(f"bad {quoted} on cpu", {"KEY": SECRET, "ON": "cpu"}) == "bad $KEY on cpu"


def test_a_secret_is_masked_wherever_the_stream_is_cut_and_other_bytes_stay():
    data = b"\xff\x00 a s\xc3\xa9cret-key b s\xc3\xa9cret\r\n s\xc3\xa9c"
    for cut in range(1, len(data)):
        masker = StreamMasker({"KEY": "sécret-key"})
        shown = b"".join(map(masker.mask, (data[:cut], data[cut:], b"")))
        assert shown == data.replace("sécret-key".encode(), b"$KEY")

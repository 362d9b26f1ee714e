import ssl

import pytest

from podyard.access import certificates
from podyard_proto.parsing import InvalidInput
from podyard_shared.bus.join_tokens import KeyPair, Token


def test_a_token_with_any_one_character_mistyped_is_called_damaged():
    authority = ssl.PEM_cert_to_DER_cert(certificates.new_authority().certificate.decode())
    token = Token("token-a", "north", 1e9, "tls://127.0.0.1:4222", authority, KeyPair.new().seed)
    text = token.text
    assert Token.parse(text) == token
    # Some bits of the last character stand for nothing.
    for at in range(text.index(".") + 1, len(text.rstrip("=")) - 1):
        mistyped = text[:at] + ("B" if text[at] == "A" else "A") + text[at + 1 :]
        with pytest.raises(InvalidInput, match="damaged"):
            Token.parse(mistyped)

"""The rules by which the access list changes."""

import pytest

from podyard.access import admission
from podyard_proto.access import AccessList, Join, MakeToken, Principal, Sync
from podyard_proto.parsing import InvalidInput
from podyard_shared.bus.join_tokens import KeyPair


def key():
    return KeyPair.new().public


def with_token(hosts=2):
    request = MakeToken(key(), "north", hosts, 60)
    return admission.make_token(AccessList(1, {}), request, now=0), admission.token_name(
        request.key
    )


def test_a_token_lets_in_its_number_of_hosts_and_a_repeat_costs_nothing():
    listed, token = with_token()
    first, second = Join(key(), name="north-1"), Join(key())
    for request in (first, first, second, second):
        listed = admission.join(listed, token, request, now=1)
    assert [admission.holder_of(listed, one.key) for one in (first, second)] == [
        "north-1",
        "north-0",
    ]
    with pytest.raises(InvalidInput, match="used up: it was for 2 hosts"):
        admission.join(listed, token, Join(key()), now=1)


def test_revoking_a_host_does_not_give_its_token_another_use():
    (listed, token), request = with_token(hosts=1), Join(key())
    listed = admission.merge(admission.join(listed, token, request, 1), Sync({}, (request.key,)))
    for again in (request, Join(key())):
        with pytest.raises(InvalidInput, match="used up"):
            admission.join(listed, token, again, now=2)


@pytest.mark.parametrize(
    ("fields", "now", "message"),
    [
        ({}, 60, "has expired"),
        ({"pod": "south"}, 1, "for the pod north, not for south"),
        ({"name": "admin"}, 1, "for hosts named north-"),
        ({"key": "U" + "A" * 55}, 1, "not a user's nkey"),
    ],
)
def test_a_refusal_says_why(fields, now, message):
    listed, token = with_token()
    with pytest.raises(InvalidInput, match=message):
        admission.join(listed, token, Join(**{"key": key()} | fields), now)


def test_a_host_cannot_take_a_name_or_a_key_that_is_in_use():
    (listed, token), own = with_token(), Principal("host", key())
    listed = admission.merge(listed, Sync({"north-A": own}))
    with pytest.raises(InvalidInput, match="is taken"):
        admission.join(listed, token, Join(key(), name="north-a"), now=1)
    with pytest.raises(InvalidInput, match="is in use"):
        admission.join(listed, token, Join(own.key), now=1)


def test_a_stale_copy_brings_back_neither_a_revoked_user_nor_a_released_pod():
    listed, token = with_token()
    alice = Principal("user", key())
    listed = admission.merge(admission.join(listed, token, Join(key()), 1), Sync({"alice": alice}))
    stale = Sync(listed.principals)
    listed = admission.release_pod(admission.merge(listed, Sync({}, (alice.key,))), "north")
    assert admission.merge(listed, stale).principals == {}


def test_a_token_leaves_the_list_when_it_expires_and_its_hosts_stay():
    listed, token = with_token()
    listed = admission.join(listed, token, Join(key()), now=1)
    assert admission.expire(listed, now=59) == listed
    assert list(admission.expire(listed, now=60).principals) == ["north-0"]

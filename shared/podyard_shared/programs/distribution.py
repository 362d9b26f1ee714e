"""How each field of a batch reaches the devices."""

from collections.abc import Mapping

from podyard_proto.parsing import InvalidInput, suggest

#: A device sees its own rows of a scattered field, and all rows of the others. Every host reads a
#: broadcast field whole. Of an all-gathered one it reads its share, and is sent the rest.
WAYS = ("scatter", "broadcast", "all_gather")


def check_distribution(distribution: object) -> None:
    if isinstance(distribution, Mapping | list | tuple):
        for part in distribution.values() if isinstance(distribution, Mapping) else distribution:
            check_distribution(part)
    elif not isinstance(distribution, str) or distribution not in WAYS:
        raise InvalidInput(
            f"there is no distribution {distribution!r}; {suggest(str(distribution), WAYS)}"
        )

"""What the client and the command line raise. Bad input is `InvalidInput`, a `ValueError`."""


class PodyardError(Exception):
    """A request failed, through no fault in its input. `code` names the kind of failure."""

    def __init__(self, message: str, code: str = "unavailable") -> None:
        super().__init__(message)
        self.code = code

"""The masks that a job's parts use."""

from podyard_shared.masking import LogMasker, masked

__all__ = ["LogMasker", "masked"]

"""Submitting and following jobs from Python."""

from podyard.client.asynchronous import AsyncClient
from podyard.client.blocking import Client

__all__ = ["AsyncClient", "Client"]

"""Submitting and following jobs from Python.

`AsyncClient` (`asynchronous`) has a method for each thing that a user can ask, and `Client`
(`blocking`) wraps it for ordinary code. `finding`, `submitting`, `debugging` and `many_jobs` have
the methods for names and searches, for making jobs, for looking inside one, and for several at
once.

Under them, `address` finds the cluster, `connection` sends a request until it is answered, `paging`
reads a long answer, and `uploading` *ships* a job: it packs the job's folder as a *bundle*, and
stores that in the cluster. `job_files` lists and reads a job's outputs or checkpoint, and
`fetching` copies them into a folder. `partitions` merges what the workers report of their batches.
"""

from podyard.client.asynchronous import AsyncClient
from podyard.client.blocking import Client

__all__ = ["AsyncClient", "Client"]

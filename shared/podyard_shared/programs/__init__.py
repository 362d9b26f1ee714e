"""What a job's program returns: a description of the work, which the executor's worker runs.

A *form* is one of the four kinds of program: `Train`, `Step`, `Pipeline` and `Map`. Each checks its
fields as it is made, so that a mistake is reported where the user wrote it. A *partition* is a
fixed share of the global batch. Nothing here imports JAX.
"""

from podyard_shared.programs.common import Dataset, Mean
from podyard_shared.programs.hooks import Every, Run
from podyard_shared.programs.map import Map
from podyard_shared.programs.pipeline import Pipeline
from podyard_shared.programs.step import Step
from podyard_shared.programs.stream import Stream
from podyard_shared.programs.train import Train

__all__ = ["Dataset", "Every", "Map", "Mean", "Pipeline", "Run", "Step", "Stream", "Train"]

"""What a job's program returns. Nothing here imports JAX."""

from podyard_shared.programs.common import Dataset, Mean
from podyard_shared.programs.map import Map
from podyard_shared.programs.pipeline import Pipeline
from podyard_shared.programs.step import Step
from podyard_shared.programs.train import Train

__all__ = ["Dataset", "Map", "Mean", "Pipeline", "Step", "Train"]

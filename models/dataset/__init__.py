"""Extraction of rows, inputs and outcomes from a table. `loader` assembles the dataset."""

from models.dataset.request import TrainingRequest

__all__ = ["TrainingRequest"]

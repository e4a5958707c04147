"""Gives NumPy the settings that it has in a real run."""

from stillsane.core.process import tune_process

tune_process()

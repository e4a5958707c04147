"""The command line. Commands import their implementations when they run, so that `--help` stays fast."""

from stillsane.cli.app import main

__all__ = ["main"]

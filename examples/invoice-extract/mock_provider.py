"""Runs a command with the demo's mock provider behind PROVIDER_URL."""

import argparse
import os
import subprocess
import sys

from stillsane.demo.provider import serve_mock_provider

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "--changed", action="store_true", help="serve another model, which wraps the JSON in prose"
)
parser.add_argument("command", nargs=argparse.PARSER)
arguments = parser.parse_args()

with serve_mock_provider() as provider:
    provider.has_changed = arguments.changed
    sys.exit(subprocess.call(arguments.command, env=os.environ | provider.environ))

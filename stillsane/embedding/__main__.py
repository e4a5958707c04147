"""`python -m stillsane.embedding [NAME]` downloads a model, so that later runs need no network."""

import sys

from stillsane.core.errors import EXIT_ERROR, StillsaneError
from stillsane.embedding.model import DEFAULT_MODEL, Model, get_model_dir

try:
    Model(sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL)
except StillsaneError as error:
    print(error, file=sys.stderr)
    sys.exit(EXIT_ERROR)
print(f"The model is in {get_model_dir()}")

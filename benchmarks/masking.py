"""What masking costs on recorded answers, and how many of them it changes. None holds a credential."""

import argparse
import time
from pathlib import Path

from benchmarks.corpus import load_cases
from stillsane.config.secrets import Secrets

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--corpus", type=Path, required=True)
texts = {
    sample.text for case in load_cases(parser.parse_args().corpus) for sample in (*case.before, *case.after)
}
redact, started = Secrets().redact_text, time.process_time()
changed = sum(redact(text) != text for text in texts)
per_answer_us = (time.process_time() - started) / len(texts) * 1e6
print(f"{len(texts):,} answers of {sum(map(len, texts)) // len(texts)} characters on average")
print(f"{changed} changed, at {per_answer_us:.0f} µs of CPU each")

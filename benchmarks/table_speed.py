"""`stillsane probes` on a table, by its size: python -m benchmarks.table_speed"""

import tempfile
from pathlib import Path

from benchmarks.timing import format_medians, time_command

TARGETS = "targets: [{name: prod, base_url: 'http://localhost:8000/v1'}]\n"
CONFIGS = {
    "probes_file": "probes_file: probes.csv",
    "for_each": "probes: [{id: '{{id}}', prompt: 'Q: {{prompt}}', checks: [regex: '{{regex}}'], "
    "for_each: probes.csv}]",
}
SIZES = (1_000, 10_000)


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        config, table = Path(directory, "stillsane.yaml"), Path(directory, "probes.csv")
        for name, text in CONFIGS.items():
            config.write_text(TARGETS + text)
            for size in SIZES:
                rows = (f'order-{n},"Where is order {n}, please?",orders,days,{n}\\b\n' for n in range(size))
                table.write_text("id,prompt,tags,icontains,regex\n" + "".join(rows))
                timings = [time_command("probes", Path(directory)) for _ in range(3)]
                print(f"{name}, {size:,} rows: {format_medians(timings)}")


if __name__ == "__main__":
    main()

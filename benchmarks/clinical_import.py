"""`prognode clinical import` against a minimal baseline: pandas' `to_sql`.

Both run as subprocesses and store one row per value, indexed by patient ID. The baseline stores the
cells as strings, with no parsing, validation or duplicate detection.
"""

import csv
import random
import tempfile
from datetime import date, timedelta
from pathlib import Path

from benchmarks.measure import measure_prognode, measure_python, print_speedup

ROW_COUNTS = (1_000, 100_000)
SPELLINGS = {
    "er": ("positive", "negative", "90%", "<1%"),
    "pr": ("pos", "neg", "10%"),
    "her2": ("0", "1+", "3+", "2+ FISH negative"),
    "ki67": tuple(f"{percent}%" for percent in range(1, 100)),
    "grade": ("G1", "G2", "G3"),
}
PANDAS_SCRIPT = """
import sqlite3, sys, pandas
table = pandas.read_csv(sys.argv[1], dtype=str).drop(columns="pcr")
with sqlite3.connect(sys.argv[2]) as database:
    table.melt(["patient_id", "date", "side"]).set_index("patient_id").to_sql("clinical", database)
"""


def write_table(path: Path, row_count: int) -> None:
    rng = random.Random(0)
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(("patient_id", "date", "side", *SPELLINGS, "pcr"))
        for index in range(row_count):
            sample_date = date(2020, 1, 1) + timedelta(rng.randrange(2000))
            sample = (f"P{index:07d}", sample_date, rng.choice(("left", "right")))
            writer.writerow((*sample, *map(rng.choice, SPELLINGS.values()), rng.randrange(2)))


def main() -> None:
    for row_count in ROW_COUNTS:
        with tempfile.TemporaryDirectory() as temporary_directory:
            table, config = (
                Path(temporary_directory, "values.csv"),
                Path(temporary_directory, "config.toml"),
            )
            write_table(table, row_count)
            config.touch()
            pandas_result = measure_python(
                "-c", PANDAS_SCRIPT, table, Path(temporary_directory, "peer.db")
            )
            prognode_result = measure_prognode("clinical", "import", table, "--config", config)
            label = (
                f"`clinical import`, {row_count:,} rows of 5 values, in "
                f"{prognode_result.peak_mb:.0f} MB"
            )
            print_speedup(
                label,
                prognode_result.seconds,
                f"pandas, unchecked, in {pandas_result.peak_mb:.0f} MB",
                pandas_result.seconds,
            )


if __name__ == "__main__":
    main()

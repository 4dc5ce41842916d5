"""Write the files that are generated from the code, for `make docs`."""

from pathlib import Path

from docs.commands import render_command_index
from docs.findings_schema import render_findings_schema
from docs.tables import render_pages
from node.config.template import render_default_config, render_reference_tables

ROOT = Path(__file__).resolve().parents[1]
NOTICE = "<!-- Written by `make docs`. Change the code, not this page. -->"

CONFIGURATION_INTRODUCTION = """\
# Configuration

`prognode init` writes [`config.toml`](../config.toml) with every setting at its default. Commands
read `config.toml` in the current directory, or the file named by `--config` or `PROGNODE_CONFIG`.
The file is UTF-8 TOML. Relative paths start from its directory, and an unknown setting is an error.
"""


def generate_files() -> dict[Path, str]:
    return render_pages() | {
        ROOT / "config.toml": render_default_config(),
        ROOT / "docs/cli.md": f"{NOTICE}\n{render_command_index()}",
        ROOT / "docs/findings.md": f"{NOTICE}\n{render_findings_schema()}",
        ROOT / "docs/configuration.md": (
            f"{NOTICE}\n{CONFIGURATION_INTRODUCTION}\n{render_reference_tables()}"
        ),
    }


if __name__ == "__main__":
    for path, text in generate_files().items():
        path.write_text(text, encoding="utf-8")

"""`prognode init` and `prognode check`."""

import typer

from models.errors import PrognodeError
from node.cli.options import DEFAULT_CONFIG, ConfigOption

app = typer.Typer()


@app.command()
def init(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Write a config file with every setting, commented, at its default.

    Example: prognode init --config /etc/prognode/config.toml
    """
    from node.config.template import render_default_config

    config.parent.mkdir(parents=True, exist_ok=True)
    try:
        # The config will hold passwords and tokens.
        config.touch(mode=0o600, exist_ok=False)
        config.write_text(render_default_config(), encoding="utf-8")
    except FileExistsError:
        raise PrognodeError(f"{config} exists and was left as it is.") from None
    print(f"Wrote {config}. Add your PACS under [[peers]], then run `prognode check`.")


@app.command()
def check(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Test the config, the ports, the certificates, the disk, the models and each peer.

    The exit status is 1 if anything failed, and 0 if there were only warnings.

    Example: prognode check --config /etc/prognode/config.toml
    """
    from node.config.loader import load_config
    from node.workflow.checks import run_checks

    has_failures = False
    for result in run_checks(load_config(config), config):
        print(f"{result.level:<8} {result.subject}: {result.message}", flush=True)
        has_failures |= result.level == "failed"
    raise typer.Exit(int(has_failures))

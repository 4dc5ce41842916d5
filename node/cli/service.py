"""Commands that run, query and maintain a node."""

import os
import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption, JsonOption, get_actor, open_node_store

app = typer.Typer()

StudyArgument = Annotated[str, typer.Argument(metavar="STUDY_UID", help="Study Instance UID.")]


@app.command()
def serve(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Run the node until Ctrl-C or SIGTERM.

    Example: prognode serve --config config.toml
    """
    from node import service
    from node.config.loader import load_config

    os.umask(0o077)
    service.run_node(load_config(config), config)


@app.command()
def status(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Show the queue, failures and undelivered results.

    Example: prognode status
    """
    from node.config.loader import load_config
    from node.listings import format_status
    from node.store.database import is_node_running
    from node.store.status import read_status
    from node.workflow.delivery_status import explain_unconfigured_queues

    with open_node_store(config) as store:
        node_status = explain_unconfigured_queues(read_status(store), load_config(config))
        print(format_status(node_status, is_node_running(store.directory), as_json))


@app.command()
def worklist(
    config: ConfigOption = DEFAULT_CONFIG,
    priority: Annotated[
        Literal["high", "routine", "not-assessed"] | None, typer.Option(help="Only this priority.")
    ] = None,
    patient: Annotated[str | None, typer.Option(help="Every study under this patient ID.")] = None,
    days: Annotated[float, typer.Option(min=0, help="Studies that changed in these days.")] = 14,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="At most this many.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """List studies by priority, newest first.

    Example: prognode worklist --priority high
    """
    from node.config.loader import load_config
    from node.listings import format_worklist
    from node.store import studies
    from node.store.audit import record_audit_event
    from node.workflow.delivery_status import get_delivery_statuses

    with open_node_store(config) as store:
        rows = studies.list_worklist_studies(store, limit + 1, 0, priority, patient, days)
        statuses = get_delivery_statuses(store, load_config(config), rows)
        print(format_worklist(rows[:limit], statuses, as_json, has_more=len(rows) > limit))
        record_audit_event(store, get_actor(), "viewed the worklist")


@app.command()
def audit(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY_UID]", help="One study.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
    limit: Annotated[int, typer.Option(min=1, max=10**9, help="The latest this many.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """Show the audit trail, or one study's timeline.

    Example: prognode audit --limit 20
    """
    from node.listings import format_audit_trail
    from node.store.audit import list_audit_events

    with open_node_store(config) as store:
        print(format_audit_trail(list_audit_events(store, study, limit)[::-1], as_json))


@app.command()
def rerun(
    study: Annotated[str | None, typer.Argument(metavar="[STUDY_UID]")] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="Every study that failed all its attempts.")
    ] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Analyse a study again. Its SR is replaced only if the result changes.

    Example: prognode rerun 1.2.840.99.1
    """
    from node.store.studies import find_failed_study_uids
    from node.workflow.commands import rerun_study

    if bool(study) == failed:
        raise typer.BadParameter("Give either a Study Instance UID or --failed.")
    with open_node_store(config) as store:
        studies = [study] if study else find_failed_study_uids(store)
        for uid in studies:
            rerun_study(store, uid, get_actor())
    print(f"Studies queued for analysis: {len(studies)}.")


@app.command()
def resend(
    study: StudyArgument,
    to: Annotated[str | None, typer.Option(metavar="NAME", help="Only this destination.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Deliver a study's current results again, as the very same objects.

    Example: prognode resend 1.2.840.99.1 --to pacs
    """
    from node.config.loader import load_config
    from node.workflow.commands import resend_results

    with open_node_store(config) as store:
        delivery_count = resend_results(store, load_config(config), study, get_actor(), to)
    print(f"Deliveries queued: {delivery_count}.")


@app.command()
def resolve(
    study: StudyArgument,
    patient_id: Annotated[str, typer.Argument(help="The ID that the study belongs under.")],
    issuer: Annotated[str | None, typer.Option(help="The ID's issuer, if several use it.")] = None,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Name the right patient for a study that came under two patient IDs.

    Example: prognode resolve 1.2.840.99.1 4711
    """
    from node.workflow.patients import resolve_conflict

    with open_node_store(config) as store:
        if resolve_conflict(store, study, patient_id.strip(), issuer, get_actor()):
            print("The study is moved, and its results will be replaced.")
            print("If the refused images included new ones, send them again.")
        else:
            print("The study stays with its patient.")


@app.command()
def merge(
    old_id: Annotated[str, typer.Argument(help="The patient ID that is retired.")],
    new_id: Annotated[str, typer.Argument(help="The patient ID that survives.")],
    issuer: Annotated[str | None, typer.Option(help="The IDs' issuer, if several use it.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Even if birth dates differ.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """File one patient ID's studies and clinical values under another, now and in future.

    Example: prognode merge TEMP-17 4711
    """
    from node.workflow.merges import merge_stored_patients

    with open_node_store(config) as store:
        study_count, value_count = merge_stored_patients(
            store, old_id.strip(), new_id.strip(), issuer, get_actor(), force
        )
    print(f"Moved studies: {study_count}; clinical values: {value_count}.")


@app.command()
def abandon(
    destination: Annotated[str, typer.Argument(metavar="NAME", help="As `status` shows it.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Stop trying to make the pending deliveries to a destination.

    Example: prognode abandon old-pacs
    """
    from node.workflow.commands import abandon_deliveries

    with open_node_store(config) as store:
        print(f"Deliveries abandoned: {abandon_deliveries(store, destination, get_actor())}.")


@app.command()
def shadow(
    model: Annotated[str, typer.Argument(help="A model installed with --shadow.")],
    out: Annotated[Path, typer.Option(metavar="TABLE", help="CSV or Parquet file to write.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Export a shadow model's scores, for `models validate --outcomes`.

    Example: prognode shadow site-pcr --out scores.csv
    """
    import pandas as pd

    from models.tables import write_table
    from node.store.audit import record_audit_event
    from node.store.results import list_shadow_scores

    os.umask(0o077)
    with open_node_store(config) as store:
        rows = list_shadow_scores(store, model)
        write_table(pd.DataFrame(rows).astype({"lesion": "Int64"}), out)
        record_audit_event(store, get_actor(), "exported shadow scores", detail=model)
    print(f"Scores written to {out}: {len(rows)}.")


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(help="The tar file to write.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Save the database, images, results and models. The node may be running.

    Example: prognode backup prognode-monday.tar
    """
    from node.store.backup import create_backup

    # SIGTERM raises as Ctrl-C does, so that the temporary files are deleted.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with open_node_store(config, create=False) as store:
        missing = create_backup(store, file, get_actor())
    print(f"Backed up to {file}. It holds patient data.")
    if missing:
        print(f"Images that were missing from the data directory: {missing}.")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(help="A file that `backup` wrote.")],
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Fill an empty data directory from a backup.

    Example: prognode restore prognode-monday.tar
    """
    from node.config.loader import load_config
    from node.store import backup

    data_dir = load_config(config).node.data_dir
    backup.restore_backup(file, data_dir, get_actor())
    print(f"Restored to {data_dir}.")


@app.command()
def erase(
    patient_id: Annotated[str | None, typer.Argument(metavar="[PATIENT_ID]")] = None,
    issuer: Annotated[str | None, typer.Option(help="The ID's issuer, if several use it.")] = None,
    study: Annotated[str | None, typer.Option(metavar="UID", help="One study instead.")] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Do not ask first.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Remove a patient's images, results and clinical values from the node.

    Example: prognode erase 4711 --issuer HOSPITAL
    """
    from node.store import erasure

    if bool(patient_id) == bool(study):
        raise typer.BadParameter("Give either a patient ID or --study.")
    with open_node_store(config) as store:
        if not yes:
            typer.confirm("This cannot be undone. Erase?", abort=True)
        if patient_id:
            studies, values = erasure.erase_patient(store, patient_id, issuer, get_actor())
        else:
            studies, values = erasure.erase_study(store, str(study), get_actor()), 0
    print(f"Erased studies: {studies}; clinical values: {values}.")
    print("Copies in the PACS, the RIS and backups remain.")

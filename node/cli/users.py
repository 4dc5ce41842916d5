"""`prognode users`: manage console logins."""

import sys
from datetime import date
from typing import Annotated

import typer

from node.cli.options import DEFAULT_CONFIG, ConfigOption, get_actor, open_node_store

app = typer.Typer()
users_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
app.add_typer(users_app, name="users", help="Manage who may log in to the console.")

UserNameArgument = Annotated[str, typer.Argument(metavar="NAME", help="The name to log in with.")]


@users_app.command()
def add(
    name: UserNameArgument,
    generate: Annotated[
        bool, typer.Option("--generate", help="Make up a password and print it.")
    ] = False,
    reset: Annotated[
        bool, typer.Option("--reset", help="Give an existing user a new password.")
    ] = False,
    config: ConfigOption = DEFAULT_CONFIG,
) -> None:
    """Add a login. The password is asked for, or read from standard input.

    Example: prognode users add a.sato --generate
    """
    from node.store import users
    from node.store.database import StoreError

    with open_node_store(config) as store:
        if users.has_user(store, name) and not reset:
            raise StoreError(f"{name} exists already. Add --reset to set a new password.")
        if generate:
            password = users.generate_password()
        elif sys.stdin.isatty():
            password = typer.prompt("Password", hide_input=True, confirmation_prompt=True)
        else:
            password = sys.stdin.readline().rstrip("\r\n")
        users.set_user(store, name, password, get_actor())
    print(
        f"{users.normalize_username(name)} can log in" + (f" with {password}" if generate else ".")
    )


@users_app.command()
def remove(name: UserNameArgument, config: ConfigOption = DEFAULT_CONFIG) -> None:
    """Remove a login and end its sessions.

    Example: prognode users remove a.sato
    """
    from node.store import users

    with open_node_store(config) as store:
        users.remove_user(store, name, get_actor())
    print(f"{users.normalize_username(name)} can no longer log in.")


@users_app.command("list")
def list_logins(config: ConfigOption = DEFAULT_CONFIG) -> None:
    """List the logins.

    Example: prognode users list
    """
    from node.store import users

    with open_node_store(config) as store:
        accounts = users.list_users(store)
    for user in accounts:
        print(f"{user.name:24} added {date.fromtimestamp(user.created)}")
    if not accounts:
        print("No one can log in yet. `prognode users add NAME` adds a login.")

"""Lookup of recipes by name. Imports are lazy, because some recipes load slow libraries."""

from importlib import import_module
from typing import TYPE_CHECKING

from models.errors import ModelError

if TYPE_CHECKING:
    from models.recipes.base import Recipe

RECIPE_NAMES = ("shrinkage", "cad-pcr", "nodes", "prognosis", "rectal", "auto")


def get_recipe_class(name: str) -> type[Recipe]:
    if name not in RECIPE_NAMES:
        raise ModelError(
            f"There is no recipe called {name}. The recipes are {', '.join(RECIPE_NAMES)}."
        )
    module = import_module(f"models.recipes.{name.replace('-', '_')}")
    return getattr(module, name.title().replace("-", "") + "Recipe")

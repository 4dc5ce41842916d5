"""Input groups, as defined in the papers or in a user's groups file."""

import json
import re
import tomllib
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from models.bundle.card import ModelInput
from models.bundle.scoring import get_encoded_column_names
from models.clinical.variables import find_variable_name
from models.errors import ModelError
from models.tables import RawTable, normalize_column_name, read_raw_table

InputGroups = dict[str, list[ModelInput]]

MAX_GROUPS_FILE_BYTES = 2**24
SEQUENCES = ("DCE", "T2", "ADC", "PET")
# Table 5 of the prognosis paper.
PROGNOSIS_GROUPS = {
    "patient": r"age|meno\w*|bmi|sex",
    "tumour": r"subtype|histology|grade|stage|[cp][tn]|\w*(size|nodes)\w*",
    "receptors": r"(er|pr|pgr|hr|her2|ki67)(_\w+)?",
    "liver and kidney": r"bilirubin|creatinine",
    "glucose metabolism": r"glucose|insulin|hba1c|homa|diabetes",
}


def get_sequence_name(model_input: ModelInput) -> str | None:
    prefix = model_input.name.removeprefix("baseline_").partition("_")[0].upper()
    return prefix if model_input.source == "feature" and prefix in SEQUENCES else None


def build_default_groups(recipe: str, inputs: Sequence[ModelInput]) -> InputGroups:
    groups: InputGroups = {}
    for model_input in inputs:
        if recipe == "rectal":
            group = "texture" if model_input.source == "feature" else "clinical"
        elif model_input.source == "clinical":
            name = model_input.name.removesuffix("_as_given")
            matching_groups = (
                g for g, names in PROGNOSIS_GROUPS.items() if re.fullmatch(names, name)
            )
            group = next(matching_groups, "other")
        else:
            group = get_sequence_name(model_input) or f"{model_input.source}s"
        groups.setdefault(group, []).append(model_input)
    return groups


def build_comparison_groups(inputs: Sequence[ModelInput]) -> InputGroups:
    """Return the groups of Table 3 of the shrinkage paper.

    These are each sequence and all sequences, with and without clinical inputs.
    """
    clinical_inputs = [model_input for model_input in inputs if model_input.source == "clinical"]
    image_groups = {
        name: [model_input for model_input in inputs if get_sequence_name(model_input) == name]
        for name in SEQUENCES
    }
    image_groups["Radiomics"] = [
        model_input for model_input in inputs if model_input.source != "clinical"
    ]
    image_groups = {
        name: group_inputs for name, group_inputs in image_groups.items() if group_inputs
    }
    if not clinical_inputs:
        return image_groups
    combined_groups = {
        f"{name} + Clinical": group_inputs + clinical_inputs
        for name, group_inputs in image_groups.items()
    }
    return image_groups | {"Clinical": clinical_inputs} | combined_groups


def get_group_columns(groups: InputGroups) -> dict[str, list[str]]:
    return {
        group: [
            column
            for model_input in group_inputs
            for column in get_encoded_column_names(model_input)
        ]
        for group, group_inputs in groups.items()
    }


def load_groups(path: Path, inputs: Sequence[ModelInput], table: RawTable) -> InputGroups:
    """Assign each of `inputs` to the first matching group in `path`. Drop unmatched inputs."""
    groups: InputGroups = {}
    unassigned = {model_input.name: model_input for model_input in inputs}
    for group, patterns in _read_groups_file(path).items():
        for pattern in patterns:
            matched = [
                name
                for name, model_input in unassigned.items()
                if _matches_pattern(pattern, model_input)
            ]
            if not matched and not any(
                _matches_pattern(pattern, ModelInput(name=h)) for h in table.header
            ):
                raise ModelError(f"{path}: group {group} names {pattern}, which is not a column.")
            for name in matched:
                groups.setdefault(group, []).append(unassigned.pop(name))
    return groups


def _matches_pattern(pattern: str, model_input: ModelInput) -> bool:
    names = (model_input.name, model_input.column or model_input.name)
    if "*" in pattern:
        return any(fnmatchcase(name.lower(), pattern.lower()) for name in names)
    if model_input.source == "feature":
        return pattern.lower() == model_input.name.lower()
    return any(
        normalize_column_name(pattern) == normalize_column_name(name)
        or find_variable_name(pattern) == name
        for name in names
    )


def _read_groups_file(path: Path) -> dict[str, list[str]]:
    suffix = path.suffix.lower()
    if suffix not in (".toml", ".json"):
        return _read_groups_table(path)
    try:
        if path.stat().st_size > MAX_GROUPS_FILE_BYTES:
            raise ModelError(f"{path} is larger than {MAX_GROUPS_FILE_BYTES // 2**20} MB.")
        text = path.read_text(encoding="utf-8-sig")
        groups = tomllib.loads(text) if suffix == ".toml" else json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} cannot be read: {error}") from None
    if isinstance(groups, dict) and isinstance(groups.get("groups"), dict):
        groups = groups["groups"]
    if not isinstance(groups, dict) or not all(
        isinstance(names, list) and all(isinstance(name, str) for name in names)
        for names in groups.values()
    ):
        raise ModelError(f'{path} must give each group a list, such as texture = ["T2_*"].')
    return groups


def _read_groups_table(path: Path) -> dict[str, list[str]]:
    table = read_raw_table(path, expected=("group",))
    if len(table.keys) != 2 or "group" not in table.keys:
        raise ModelError(
            f"{path} must be TOML, JSON, or a table with the columns group and column."
        )
    groups: dict[str, list[str]] = {}
    names = table.get_strings(next(key for key in table.keys if key != "group"))
    for group, name in zip(table.get_strings("group"), names, strict=True):
        if group and name:
            groups.setdefault(group, []).append(name)
    return groups

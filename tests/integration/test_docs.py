import json
import re
import shlex

import pytest
import typer.main

from node.cli import app
from node.config.loader import Config
from tests.support.environment import PROJECT_ROOT
from tests.support.result_builders import build_findings

PAGES = [PROJECT_ROOT / "README.md", *sorted(PROJECT_ROOT.glob("docs/*.md"))]
CHANGELOG = PROJECT_ROOT / "CHANGELOG.md"


def get_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, CHANGELOG], ids=lambda page: page.name)
def test_links_and_named_source_files_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in get_anchors(target), f"{path}#{anchor}"
    for path in re.findall(r"`((?:node|pipelines|models|tests|deploy)/[\w/]+\.\w+)`", text):
        assert (PROJECT_ROOT / path).exists(), path


def test_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []


def test_example_commands_and_options_exist():
    root_command = typer.main.get_command(app)
    text = "\n".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    examples = re.findall(r"(?m)^prognode (.*)", text)
    assert examples
    for example in examples:
        command, arguments = root_command, shlex.split(example, comments=True)
        while hasattr(command, "commands"):
            command = command.commands[arguments.pop(0)]
        options = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in arguments if word.startswith("--")} <= options, example


def test_named_settings_and_options_exist():
    text = "\n".join(page.read_text() for page in [*PAGES, CHANGELOG])
    defaults = Config().model_dump()
    settings = re.findall(rf"`({'|'.join(defaults)})\.(\w+)[` ]", text)
    assert settings
    assert [(section, name) for section, name in settings if name not in defaults[section]] == []
    command_index = (PROJECT_ROOT / "docs/cli.md").read_text()
    options = set(re.findall(r"`(--[\w-]+)", text)) - {"--managed-python"}
    assert options <= set(re.findall(r"--[\w-]+", command_index))


def test_findings_schema_matches_written_fields():
    document = json.loads(build_findings().to_summary_json())
    sections = re.split(r"(?m)^## (\w+)$", (PROJECT_ROOT / "docs/findings.md").read_text())
    fields = {
        title: set(re.findall(r"(?m)^- `(\w+)`", body))
        for title, body in zip(sections[1::2], sections[2::2], strict=True)
    }
    assert fields["Findings"] | {"notice"} == document.keys()
    assert fields["Lesion"] == document["lesions"][0].keys()

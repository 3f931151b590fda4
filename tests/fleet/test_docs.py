"""The examples in the README and the docs.

A page's `sh` and `python` blocks run in order, in one empty folder, against a real fleet. A block whose first
line is `# name.ext` is saved as that file. A `bash` block cannot run here, so its commands are only parsed.
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

import click
import pytest

from meshd.cli.main import meshd
from tests.fleet.conftest import PATIENT
from tests.fleet.harness import PATIENCE, Fleet, find_server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# These would reach past the test's own fleet and folder.
OUTSIDE = re.compile(
    r"\b(sudo|make|systemctl|journalctl|npm|pip|nats(?![-\w])|meshd (install|serve|pause|resume|doctor))\b"
)


def blocks(page, *languages):
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```$", page.read_text(), re.DOTALL | re.MULTILINE)
    return [(language, textwrap.dedent(text)) for _, language, text in found if language in languages]


def file_name(text):
    return (named := re.match(r"# ([\w-]+\.\w+)\n", text)) and named[1]


def runnable(page):
    return [text for _, text in blocks(page, "sh", "python") if not file_name(text)]


def meshd_commands(text):
    for line in text.replace("\\\n", " ").splitlines():
        if re.search(r"\bmeshd [a-z]", line):
            lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
            lexer.whitespace_split = True
            for _, group in itertools.groupby(lexer, key=lambda word: bool(word.strip("();<>|&"))):
                words = list(itertools.dropwhile(lambda word: word == "sudo" or "=" in word, group))
                if words[:1] == ["meshd"]:
                    yield words[1:]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    programs = {"render": {"command": ["echo", "frame", "{}"]}}
    with Fleet(tmp_path_factory.mktemp("lab"), programs=programs, timings=PATIENT) as fleet:
        fleet.env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{fleet.env['PATH']}"
        fleet.start("ws1", "ws2", "ws3")
        yield fleet


def run_page(lab, page, folder):
    for language, text in blocks(page, "sh", "python", "toml", "json"):
        if name := file_name(text):
            (folder / name).write_text(text.partition("\n")[2])
        elif language in ("sh", "python"):
            assert not OUTSIDE.search(re.sub(r"#.*", "", text)), f"{page.name}: mark as bash:\n{text}"
            program = ("bash", "-e", "-o", "pipefail") if language == "sh" else (sys.executable,)
            child = lab.spawn(
                *program, "-c", text, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
            )
            said = child.communicate(timeout=PATIENCE)[0].decode(errors="replace")
            assert child.returncode == 0, f"{page.name}:\n{text}\n{said}"


@pytest.mark.thorough
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(lab, page, tmp_path):
    run_page(lab, page, tmp_path)


@pytest.mark.thorough
def test_the_recipe_for_several_members_works_as_typed_and_lets_nobody_else_in(sandbox):
    (recipe,) = (text for _, text in blocks(ROOT / "docs/configuration.md", "bash") if "nats-server" in text)
    # On a port of its own.
    port = sandbox.reserve_port()
    recipe = recipe.replace("4222", str(port)).replace("--jetstream", f"--port {port} --jetstream")
    path = os.pathsep.join(
        (str(Path(sys.executable).parent), str(Path(find_server()).parent), os.environ["PATH"])
    )
    script = f"{recipe} until meshd run --members c -- true; do :; done"
    assert sandbox.spawn("bash", "-c", script, env={"PATH": path}).wait(PATIENCE) == 0
    assert "Authorization Violation" in sandbox.cli("jobs", "--server", f"127.0.0.1:{port}", code=3).stderr
    assert (sandbox.folder / "trial").stat().st_mode & 0o077 == 0


def test_examples_that_cannot_run_here_use_commands_and_options_that_exist():
    shown = [words for page in PAGES for _, text in blocks(page, "bash") for words in meshd_commands(text)]
    assert shown
    for name, *arguments in shown:
        command = meshd.commands[name]
        if isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        context = click.Context(command, **command.context_settings)
        _, left_over, _ = command.make_parser(context).parse_args(arguments)
        assert not left_over, name


def test_the_manual_names_every_command_and_option():
    manual = "".join(page.read_text() for page in PAGES)
    missing = [name for name in meshd.commands if not re.search(rf"`(meshd )?{name}\b", manual)]
    for command in (*meshd.commands.values(), *meshd.commands["user"].commands.values()):
        options = (each for each in command.params if isinstance(each, click.Option))
        missing += [each.opts[0] for each in options if not any(flag in manual for flag in each.opts)]
    assert missing == []


def prose(page):
    return re.sub(r"^( *)```.*?^\1```$", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading_that_exist():
    broken = []
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert [page.name for page in others if f"(docs/{page.name})" not in readme.read_text()] == []

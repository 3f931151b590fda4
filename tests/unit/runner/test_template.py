import pytest

from meshd.runner.template import fill, parse, with_input


@pytest.mark.parametrize(
    ("argument", "value", "filled"),
    [
        ("{}", "a b; $(c) 'd'", "a b; $(c) 'd'"),
        ("{}.{index}.{}", "a", "a.7.a"),
        ("{}", "{index}{}", "{index}{}"),
        ("--lr={lr}", {"lr": 0.5}, "--lr=0.5"),
        ("{index}", {"index": 1}, "7"),
        ("{other}", {"lr": 0.5}, "{other}"),
        ("{}", {"a": [True, None, "é"]}, '{"a": [true, null, "é"]}'),
        ("{}", b"caf\xe9", "caf\udce9"),
        ("{{}} {}", "a", "{} a"),
        ("${index} ${} ${x:-{}}", "a", "${index} ${} ${x:-a}"),
        ("{print $1}", "a", "{print $1}"),
        ('{"k": {}}', "a", '{"k": a}'),
        ("} {", "a", "} {"),
        ("{{lr}} {{index}} {{.}} {{{lr}}}", {"lr": 0.5}, "{lr} {index} {.} {{lr}}"),
        ("{{other}} {{ .Id }} {{a} {b}}", {"lr": 0.5}, "{{other}} {{ .Id }} {{a} {b}}"),
        ("{file/.} {file//} {other.} {#}", {"file": "in/a.fq"}, "a in {other.} 8"),
        ("{n.}", {"n.": 1, "n": "a.b"}, "1"),
    ],
)
def test_placeholders_are_filled_once_and_other_braces_stay(argument, value, filled):
    assert fill(parse(argument), 7, value) == filled


@pytest.mark.parametrize(
    ("command", "appended"),
    [
        ("wc", True),
        ("awk {print}", True),
        ("echo {{}} ${}", True),
        ("cp {} {}.bak", False),
        ("echo a{}", False),
        ("echo {index}", False),
        ("echo {/.}", False),
        ("echo {#}", False),
        ("echo {{.}}", True),
        ("sh -c $1 name", True),
        ("sh script", True),
        ("grep -c sh", True),
    ],
)
def test_the_input_is_appended_only_without_a_placeholder(command, appended):
    assert with_input(command.split()) == command.split() + ["{}"] * appended


@pytest.mark.parametrize("command", ["sh -c $1", "/bin/bash -ec $@", "nice bash -euo pipefail -c ${1}"])
def test_a_shells_script_gets_the_input_as_its_first_parameter(command):
    assert with_input(command.split()) == [*command.split(), "{}", "{}"]


@pytest.mark.parametrize(
    ("path", "forms"),
    [
        ("a/b.tar.gz", "a/b.tar|b.tar.gz|a|b.tar"),
        ("a.d/b", "a.d/b|b|a.d|b"),
        ("b.c", "b|b.c|.|b"),
        ("/b", "/b|b|/|b"),
        ("a//b/", "a//b/||a|"),
        (".rc", "|.rc|.|"),
        ("/", "/||/|"),
    ],
)
def test_the_forms_of_a_path_are_those_of_gnu_parallel(path, forms):
    assert fill(parse("{.}|{/}|{//}|{/.}"), 0, path) == forms

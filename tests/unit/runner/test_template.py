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
    ],
)
def test_the_input_is_appended_only_without_a_placeholder(command, appended):
    assert with_input(command.split()) == command.split() + ["{}"] * appended

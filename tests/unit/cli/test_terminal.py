from meshd.cli.terminal import print_table, say

HOSTILE = "a\x1b[2J\x9b\n\u202e\udcffé"
SPELLED = r"a\x1b[2J\x9b\n\u202e\udcffé"


def test_no_control_character_passes_through_a_table_or_a_message(capsys):
    print_table([[HOSTILE]])
    say(HOSTILE)
    assert capsys.readouterr() == (f"{SPELLED}\n", f"meshd: {SPELLED}\n")


def test_columns_line_up_under_wide_characters(capsys):
    print_table([["名前", 1], ["abc", None]])
    assert capsys.readouterr().out == "名前  1\nabc   -\n"

import re

from tools import generate_flags


def test_the_page_of_flags_is_up_to_date():
    written = generate_flags.PAGE.read_text(encoding="utf-8")
    assert written == generate_flags.render(), "Run tools/generate_flags.py."


def test_a_command_has_each_of_its_flags_once_in_the_sections_that_it_links_to():
    page = generate_flags.render()
    sections = dict(re.findall(r"^## (.*)\n\n((?:\|.*\n)+)", page, re.MULTILINE))
    commands = generate_flags.find_commands()
    assert {"gateway serve", "engine-worker", "kvstore"} < commands.keys()
    for name, (parser, _) in commands.items():
        links = re.search(rf"^\| `{name}( MODEL)?` .*", page, re.MULTILINE)[0]
        rows = "".join(sections[title] for title in re.findall(r"\[(.*?)\]", links))
        listed = re.findall(r"^\| `(--[\w-]+)`", rows, re.MULTILINE)
        offered = {flag for flag in parser._option_string_actions if re.match("--(?!no-)", flag)}
        assert len(listed) == len(set(listed)), name
        some = {"--model", "--add-model", "--version"}  # the page's introduction has these
        assert {*listed, "--config", "--help", *some} == offered | some, name

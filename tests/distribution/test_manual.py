import re

import pytest
from batchyard.settings import Settings
from support.commands import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_every_setting_is_listed_with_its_default():
    table = (ROOT / "docs/settings.md").read_text()
    listed = dict(re.findall(r"^\| `([A-Z_]+)` \| (?:`(.*?)` )?\|", table, re.MULTILINE))
    assert listed.keys() == {name.upper() for name in Settings.model_fields}
    stated = Settings(**{name.lower(): value for name, value in listed.items() if value})
    assert stated.model_copy(update={"data_dir": stated.data_dir.expanduser()}) == Settings()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_every_warning_is_listed():
    sources = [
        path
        for folder in ("coordinator", "formats", "rows", "stages", "translation")
        for path in (ROOT / folder).rglob("*.py")
    ]
    code = "".join(path.read_text() for path in sources)
    codes = set(re.findall(r'(?:[Rr]emark\(|\.warn\([^"]*?)\s*"(\w+)"', code))
    listed = "".join(page.read_text().partition("## Warnings")[2].partition("\n## ")[0] for page in PAGES)
    assert {"answer_cut", "empty_record"} <= codes
    assert codes - set(re.findall(r"`(\w+)`", listed)) == set()

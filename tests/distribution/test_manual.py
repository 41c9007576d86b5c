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

import re
from pathlib import Path

from tests.doc_examples import run_page

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_learns(dsn, db, tmp_path):
    printed = run_page(ROOT / "README.md", dsn, db.connection, tmp_path)
    assert float(re.search(r"Decimal\('([\d.]+)'\)", printed)[1]) > 0.9


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"

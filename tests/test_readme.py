import re
from pathlib import Path

from tests.helpers.doc_examples import examples, run_page

ROOT = Path(__file__).parents[1]


def test_the_readmes_example_learns(dsn, db, tmp_path):
    printed = run_page(ROOT / "README.md", dsn, db.connection, tmp_path)
    assert float(re.search(r"Decimal\('([\d.]+)'\)", printed)[1]) > 0.9
    accuracy = "SELECT (metrics->>'accuracy')::float8 FROM madgpu.evaluate('first_model', 'points')"
    assert db.value(accuracy) > 0.9
    assert db.value("SELECT count(*) FROM measured WHERE length BETWEEN 0 AND 1.5") == 1000


def test_the_readmes_device_map_is_what_the_planner_gives(db):
    (output,) = re.findall(r"```text\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in output.splitlines())
    (plan,) = [each for each in examples(ROOT / "docs/gpus.md") if "plan_devices" in each.code]
    planned = db.connection.execute(plan.code)
    assert header == [column.name for column in planned.description]
    assert rows == [[str(value) for value in row] for row in planned]
    assert f"SELECT {', '.join(header)} FROM" in examples(ROOT / "README.md")[0].code


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        # A regular expression in a code example can look like a link.
        prose = re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"

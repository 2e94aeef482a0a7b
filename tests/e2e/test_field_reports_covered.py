"""Each fault that others have reported has a test. `pytest -m field_report` runs them."""

import re

import pytest

from tests.support.needs import ROOT

REPORTS = ROOT.parent / "shared" / "field-reports.md"


@pytest.mark.skipif(not REPORTS.exists(), reason="../shared/field-reports.md is not here")
def test_the_marked_reports_are_the_first_address_of_each_case():
    cases = REPORTS.read_text("utf-8").split("\n### ")[1:]
    listed = {"#".join(re.search(r"github\.com/(\S+?)/(?:issues|pull)/(\d+)", case).groups()) for case in cases}
    source = "".join(file.read_text("utf-8") for file in (ROOT / "tests").rglob("test_*.py"))
    assert set(re.findall(r'(?m)^ *@pytest\.mark\.field_report\("(.+)"\)$', source)) == listed
    assert len(listed) == len(cases) > 0

import re

import yaml

from latbench import __version__
from support.docs import PAGES, ROOT


def test_the_charts_the_docs_and_the_changelog_carry_the_packages_version():
    for chart in (ROOT / "charts").iterdir():
        about = yaml.safe_load((chart / "Chart.yaml").read_text())
        assert about["version"] == about["appVersion"] == __version__
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    assert set(re.findall(r"(?:/latbench:|latbench-operator-|\[version )(\d+\.\d+\.\d+)", text)) == {__version__}
    assert re.findall(r"^## (\d\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == __version__

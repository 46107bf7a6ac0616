import re

import pytest

from tests.docs.pages import CHECKOUT, PAGES, anchors, code_spans, links

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if "://" not in link and not leads_somewhere(page, link)] == []


@each_page
def test_the_source_paths_that_it_names_exist(page):
    packages = "sidecar|policies|predictor|gpu_probe|benchmarks|testbed|tests|k8s|monitoring"
    paths = [span for span in code_spans(page) if re.fullmatch(rf"({packages})/[\w./-]*", span)]
    paths = [path for path in paths if path != "predictor/rollback"]  # an admin route
    assert [path for path in paths if not (CHECKOUT / path).exists()] == []


def test_the_readme_leads_to_every_page():
    readme = CHECKOUT / "README.md"
    linked = {CHECKOUT / link.partition("#")[0] for link in links(readme)}
    assert set(PAGES) - linked == {readme}

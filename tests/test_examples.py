"""Every example of the manual and of the docstrings."""

import doctest
import importlib
import pathlib
import pkgutil
import re

import jax
import jax.numpy as jnp
import matplotlib
import numpy as np
import pytest

import jaxdual as jd

ROOT = pathlib.Path(__file__).parents[1]
blocks = lambda page: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if blocks(page)]
MODULES = [importlib.import_module(found.name) for found in pkgutil.walk_packages(jd.__path__, "jaxdual.")]
DOCTESTS = [test for module in MODULES for test in doctest.DocTestFinder().find(module) if test.examples]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page):
    namespace = {}
    for block in blocks(page):
        exec(compile(block, str(page), "exec"), namespace)
    failed = [name for name, value in namespace.items() if not np.all(getattr(value, "ok", True))]
    assert not failed


@pytest.mark.slow
@pytest.mark.parametrize("test", DOCTESTS, ids=lambda test: test.name)
def test_docstring(test):
    test.globs = dict(jax=jax, jnp=jnp, np=np, jd=jd)
    assert doctest.DocTestRunner().run(test).failed == 0


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        for target in re.findall(r"\]\((?!http)([^)#]+\.(?:md|png))", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


def test_the_reference_lists_every_public_name():
    assert set(jd.__all__) <= set(re.findall(r"(?m)^::: .*\.(\w+)$", (ROOT / "docs/reference.md").read_text()))

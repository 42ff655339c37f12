"""The rules of `docs/code-map.md`, which keep a change to one part from spreading to the others."""

import ast
import importlib.util
import re
from pathlib import Path

import jaxdual as jd
from jaxdual.bases import BASES

ROOT = Path(jd.__file__).parent
SOURCES = {path.relative_to(ROOT): path.read_text() for path in ROOT.rglob("*.py")}
# A folder imports only from those before it. The files at the top are tools for all of them.
FOLDERS = ["tracing", "model", "propagators", "analysis", "bases", "dual", "planning", "quantities"]
FOLDERS += ["sampling", "embedding", "data", "filtering", "estimation", "neural", "storage", "plot"]


def outside(*places):
    return {path: text for path, text in SOURCES.items() if not path.as_posix().startswith(places)}


def test_imports_point_one_way():
    assert {path.parts[0] for path in SOURCES if len(path.parts) > 1} == set(FOLDERS)
    for path, text in SOURCES.items():
        if path.parts[0] not in FOLDERS:
            continue
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.ImportFrom) and node.level:
                name = importlib.util.resolve_name("." * node.level + (node.module or ""), f"jaxdual.{path.parts[0]}")
                if (folder := [*name.split("."), ""][1]) in FOLDERS:
                    assert FOLDERS.index(folder) <= FOLDERS.index(path.parts[0]), f"{path} imports {name}"


def test_only_one_folder_touches_the_internals_of_jax():
    internals = re.compile(r"jax\.(core|extend|interpreters|_src)|equinox\.internal|\.(jaxpr|aval|eqns)\b")
    assert not [path for path, text in outside("tracing/").items() if internals.search(text)]


def test_no_loop_or_program_is_unrolled_by_inlining():
    direct = re.compile(r"(?<!`)(lax\.(scan|map|fori_loop|while_loop)|jax\.jit|eqx\.filter_jit)\b")
    never_inside_a_program = "loops.py", "tracing/inlining.py", "tracing/memory.py", "sweeping.py", "neural/"
    assert not [path for path, text in outside(*never_inside_a_program).items() if direct.search(text)]


def test_only_the_bases_know_their_names_and_placements():
    for path, text in outside("bases/", "storage/format_1.py").items():
        for node in ast.walk(ast.parse(text)):
            assert not (isinstance(node, ast.Constant) and node.value in BASES), f"{path} names {node.value}"
            if isinstance(node, ast.Subscript):
                assert not ast.unparse(node.value).endswith("placement"), f"{path} has {ast.unparse(node)}"

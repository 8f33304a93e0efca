"""The examples and the docs' examples run, and the generated files are current."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import serving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [path for path in sorted((ROOT / "examples").glob("*.py")) if "__main__" in path.read_text()]
# Runs Python as a notebook would, so that a page can `await` outside a function.
RUNNER = """
import ast, asyncio, sys
outcome = eval(compile(sys.stdin.read(), "page", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {"__name__": "__main__"})
outcome and asyncio.run(outcome)
"""


def run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-4000:]
    return result.stdout


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
@pytest.mark.slow
def test_an_example_reaches_its_answer(url, example):
    assert run([sys.executable, example, "--url", url])


@pytest.mark.slow
@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "(?:sh|python)")], ids=lambda path: path.name)
def test_a_pages_examples_run(page, tmp_path):
    with serving("--data-dir", tmp_path / "data") as service:
        shell, python = (
            "\n".join(blocks(page, kind)).replace("http://127.0.0.1:8000", service.url) for kind in ("sh", "python")
        )
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = os.environ | {"no_proxy": "127.0.0.1", "PATH": path}
        printed = run(["bash", "-e", "-o", "pipefail", "-c", shell], cwd=tmp_path, env=environment)
        run([sys.executable, "-c", RUNNER], input=python, cwd=tmp_path, env=environment)
    # A JSON block shows what the commands before it print, and curl exits with 0 even on a problem.
    shown = [re.sub(r"\s", "", block) for block in blocks(page, "json")]
    printed = re.sub(r"\s", "", printed)
    for text in shown:
        assert text in printed
    assert printed.count('"code":') == sum(text.count('"code":') for text in shown), printed


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_generated_files_are_current():
    found = importlib.util.spec_from_file_location("generate", ROOT / "scripts" / "generate.py")
    script = importlib.util.module_from_spec(found)
    found.loader.exec_module(script)
    stale = [name for name, content in script.generated().items() if (ROOT / name).read_text() != content]
    assert not stale, "run `make generate`"

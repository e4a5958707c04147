"""The README's config, workflow, commands and report are real, and no page links to nothing."""

import re
import shlex
from pathlib import Path

import pytest

from tests.fakes.provider import Reply

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = [
    *sorted(ROOT.glob("*.md")),
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("examples/*/README.md")),
]


def find_code_blocks(language, heading=None):
    text = README.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else README
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_readme_first_finding_is_printed_by_demo(workspace):
    # The demo's app has several wordings of the statement, and a run may quote any of them.
    pattern = re.escape(find_code_blocks("text")[0]).replace(re.escape("Deleting a workspace"), ".+")
    assert re.search(pattern, workspace.run("demo").stdout)


def test_readme_curl_commands_end_in_pass(cli):
    [_, block] = find_code_blocks("sh", "Watch your own app")
    init, *commands = (shlex.split(line, comments=True)[1:] for line in block.splitlines())
    (cli.path / "request.txt").write_text(
        f"""curl {cli.provider.url}/chat --json '{{"question": "Open today?"}}'"""
    )
    cli.provider.answer = lambda prompt: Reply(body={"answer": "We open daily."})

    assert cli.run(*(word.removeprefix("~/") for word in init), "--embedder", "hashing").returncode == 0
    assert [cli.run(*command).returncode for command in commands] == [0, 0]


def test_readme_workflow_matches_init_output(cli):
    cli.run("init", "--github")
    assert (cli.path / ".github/workflows/stillsane.yml").read_text() == find_code_blocks("yaml")[1]


def test_readme_commands_on_its_config_print_its_report(cli):
    init, *commands = re.findall(r"(?m)^stillsane (\w+)", find_code_blocks("sh", "Watch a model API")[0])
    assert cli.run(init).returncode == 0
    config = find_code_blocks("yaml")[0].replace("https://api.openai.com/v1", cli.provider.url)
    (cli.path / "stillsane.yaml").write_text(f"{config}embedder: hashing\n")
    cli.env["PROVIDER_API_KEY"] = "a-test-key"

    cli.provider.answer = lambda prompt: '{"total": 1240.5}'
    assert [cli.run(command).returncode for command in commands] == [0, 0, 0]

    cli.provider.answer = lambda prompt: 'Sure! {"total": 1240.5}'
    assert set(find_code_blocks("text")[1].splitlines()) <= set(cli.run("check").stdout.splitlines())


def list_anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_docs_links_all_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        assert not anchor or anchor in list_anchors(linked), f"{path}#{anchor}"

"""The manual's examples, for tests to run. `manual/test_pages.py` finds those that none runs."""

import re
import shlex

from tests.support.workspace import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def all_blocks(language):
    return [text for page in PAGES for text in blocks(page, language)]


def lines_of(block):
    """Of a shell block, less their comments."""
    return [re.sub(r" +# .*", "", text) for text in block.replace("\\\n", " ").splitlines()]


def example(language, containing):
    """The one block in the whole manual that has this text."""
    [found] = (text for text in all_blocks(language) if containing in text)
    return found


def line(containing):
    """The one shell line that has this text."""
    [found] = {text for block in all_blocks("sh") for text in lines_of(block) if containing in text}
    return found


def typed(containing):
    """What that line passes to gpufleet."""
    program, *arguments = shlex.split(line(containing))
    assert program == "gpufleet"
    return arguments

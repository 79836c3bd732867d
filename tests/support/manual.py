"""The pages of the manual, and their code blocks."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]

_CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


class CodeBlock(NamedTuple):
    language: str
    code: str
    line_number: int


def read_page(page):
    return (ROOT / page).read_text(encoding="utf-8")


def read_prose(page):
    return _CODE_BLOCK.sub("", read_page(page))


def list_code_blocks(page):
    text = read_page(page)
    return [CodeBlock(*match.groups(), text.count("\n", 0, match.start()) + 1) for match in _CODE_BLOCK.finditer(text)]

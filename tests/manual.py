"""Extract the code blocks and commands of the current manual, and of the first release's."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
RELEASED_DOCS = Path(__file__).parent / "stored/1/manual"
PAGES = [DOCS.parent / "README.md", *sorted(DOCS.glob("*.md"))]
# A line with brackets is a synopsis, not a command.
COMMAND = re.compile(
    r"^(?:leaf-jax|python barn\.pyz|python -m experiments\.(?:maturity|curing|seedlings|benchmark))\b[^\[]*$"
)


def extract_blocks(page, language=r"\w*"):
    matches = re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    return [text for block_language, text in matches if re.fullmatch(language, block_language)]


def extract_commands():
    pages = [*PAGES, *RELEASED_DOCS.iterdir()]
    lines = (
        line for page in pages for block in extract_blocks(page) for line in block.replace("\\\n", " ").splitlines()
    )
    return sorted({" ".join(line.partition(" #")[0].split()) for line in lines if COMMAND.match(line)})

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def blocks(page):
    """The language and the text of each code block of a page."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)


def snippets(page, language):
    return [text for its_language, text in blocks(page) if its_language == language]

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def snippets(page, language):
    """The code blocks of a page."""
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)

"""MkDocs hooks that bring the pages outside docs/ into the site.

Pages link to each other by their paths in the repository, so that they also read well as plain files.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
SITE_PATHS = {
    "README.md": "overview.md",
    "cluster/README.md": "guides/start-a-cluster.md",
    "CHANGELOG.md": "changelog.md",
}
REPOSITORY_PATHS = {site_path: path for path, site_path in SITE_PATHS.items()}


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for path, site_path in SITE_PATHS.items():
        files.append(File.generated(config, site_path, abs_src_path=str(ROOT / path)))
    return files


def on_page_markdown(markdown: str, page: Page, config: MkDocsConfig, files: Files) -> str:
    """Rewrites each relative link from a path in the repository to a path in the site."""
    site_path = page.file.src_uri
    path = REPOSITORY_PATHS.get(site_path, f"docs/{site_path}")

    def rewritten(link: re.Match[str]) -> str:
        target = posixpath.normpath(posixpath.join(posixpath.dirname(path), link[1]))
        site_target = SITE_PATHS.get(target, target.removeprefix("docs/"))
        return "](" + posixpath.relpath(site_target, posixpath.dirname(site_path) or ".")

    return re.sub(r"\]\((?!https?:)([^)#]+)", rewritten, markdown)

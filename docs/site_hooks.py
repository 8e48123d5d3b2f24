"""Makes MkDocs lay the site out as the repository is, so that the same relative links work in both."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/*.md", "benchmark/results/*.md"]
ATTACHMENTS = ["docs/images/*", "docs/*.ipynb", "docs/site.css", "docs/site.js"]
# A browser would download these, so each becomes a page.
SOURCES = ["LICENSE", "cleanrl_compressed/[a-z]*.py", "benchmark/_plain_drqv2.py", "rl_utils/**/huffman.py"]


def matching(patterns: list[str]) -> list[str]:
    return [path.relative_to(ROOT).as_posix() for pattern in patterns for path in sorted(ROOT.glob(pattern))]


def on_files(files: Files, config: MkDocsConfig) -> Files:
    site = [file for file in files if file.src_dir != config.docs_dir]  # These are the theme's.
    for name in matching(PAGES + ATTACHMENTS):
        site.append(File(name, str(ROOT), config.site_dir, config.use_directory_urls))
    for name in matching(SOURCES):
        language = "python" if name.endswith(".py") else "text"
        text = (ROOT / name).read_text(encoding="utf-8")
        page = f"# `{Path(name).name}`\n\n````{language}\n{text}````\n"
        site.append(File.generated(config, f"{name}.md", content=page))
    return Files(site)


def on_page_markdown(markdown: str, **_: object) -> str:
    return re.sub(r"\]\(([\w./]+\.py|LICENSE)\)", r"](\1.md)", markdown)

"""Writes reference.md from the docstrings, with griffe2md. Run it after changing a public name or its docstring."""

import functools
import re
from pathlib import Path
from typing import Any

import griffe
import griffe2md

_ROOT = Path(__file__).parents[1]
_INTRODUCTION = """# Reference

Every public name of `rl_utils`. `python docs/make_reference.py` makes this page from the docstrings, so edit those.
A script's own names, such as its buffer, are on its page, and `--help` lists its flags.
"""
_STYLE: Any = {
    "summary": False,
    "show_submodules": False,
    "show_if_no_docstring": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_bases": False,
    "inherited_members": False,
    "members_order": "source",
    "line_length": 10_000,  # Signatures are then not wrapped, which would depend on which formatter is installed.
    "heading_level": 3,
}


@functools.cache
def _package() -> Any:
    return griffe.load("rl_utils", search_paths=[_ROOT], resolve_aliases=True, resolve_external=False)


def load(module: str) -> Any:
    return _package()[module.removeprefix("rl_utils.")]


def public_modules() -> list[str]:
    paths = (path.relative_to(_ROOT).with_suffix("") for path in _ROOT.glob("rl_utils/**/*.py"))
    names = sorted(".".join(path.parts).removesuffix(".__init__") for path in paths)
    return [name for name in names if "." in name and "._" not in name and load(name).exports]


def _render_member(member: Any) -> str:
    if not (member.is_class and member.name.endswith("Args")):
        # The type of a flag has no docstring: its definition says which values it takes.
        return griffe2md.render_object_docs(member, _STYLE | {"show_if_no_docstring": member.is_attribute})

    # `--help` gives each flag's meaning and default, so a class of flags only lists their names.
    flags = [name for name, part in member.members.items() if "instance-attribute" in part.labels]
    others = [name for name, part in member.members.items() if name not in flags and not name.startswith("_")]
    text = griffe2md.render_object_docs(member, _STYLE | {"members": others or False, "merge_init_into_class": False})
    introduction, heading, rest = text.partition("\n#### ")
    names = ", ".join(f"`{name}`" for name in flags)
    return f"{introduction}\n\nIts flags, which `--help` explains: {names}.\n{heading}{rest}"


def render() -> str:
    links = ", ".join(f"[{name.partition('.')[2]}](#{name.replace('.', '')})" for name in public_modules())
    parts = [_INTRODUCTION, links]
    for name in public_modules():
        module = load(name)
        parts += [f"## {name}", module.docstring.value.split("\n\n")[0]]
        for member in sorted(module.exports):
            parts.append(_render_member(module[member]))
    lines = "\n\n".join(parts).splitlines()
    return re.sub(r"\n{3,}", "\n\n", "\n".join(line.rstrip() for line in lines)).strip() + "\n"


if __name__ == "__main__":
    (_ROOT / "docs/reference.md").write_text(render(), encoding="utf-8")

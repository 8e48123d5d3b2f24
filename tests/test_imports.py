"""Who may import whom. CONTRIBUTING.md has the map."""

import ast
import re
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest
from helpers import ROOT, SCRIPTS, python

PATHS = [*ROOT.glob("cleanrl_compressed/*.py"), *ROOT.glob("rl_utils/**/*.py"), *ROOT.glob("benchmark/*.py")]
MODULES = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path for path in PATHS}
STORAGE = (
    r"rl_utils\.(compressed_array|clips|frames|rows|codecs|buffer_state|transitions|observations|errors"
    r"|_files\.snapshots|_upgrade\.(buffers|stores))\b"
)


def imports(name):
    """For each name that a module imports: the name there, in full, and the name here."""
    package = name if MODULES[name].name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(MODULES[name].read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            source = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else None
            prefix = f"{resolve_name(source, package)}." if source else ""
            yield from ((prefix + alias.name, alias.asname or alias.name) for alias in node.names)


def offenders(importer, forbidden):
    chosen = [name for name in MODULES if re.match(importer, name)]
    assert chosen
    return [(name, target) for name in chosen for target, _ in imports(name) if re.match(forbidden, target)]


@pytest.mark.parametrize(
    ("importer", "forbidden"),
    [
        ("rl_utils|cleanrl_compressed", "cleanrl_compressed|benchmark|stable_baselines3|sb3_"),
        ("cleanrl_compressed", r"rl_utils\.(\w+\.)*_"),
        (STORAGE, f"(?!{STORAGE})rl_utils"),
        ("rl_utils.compressed_array", r"rl_utils(?!\.compressed_array)"),
    ],
)
def test_imports_go_one_way(importer, forbidden):
    assert offenders(importer, forbidden) == []


def test_no_modules_import_each_other_in_a_circle():
    def module_of(target):
        return target if target in MODULES or not target else module_of(target.rpartition(".")[0])

    graph = {name: {module_of(target) for target, _ in imports(name)} - {"", name} for name in MODULES}
    assert "rl_utils.compressed_array._kernels.table" in graph["rl_utils.compressed_array._tiles.pool"]  # relative
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_the_array_imports_itself_by_relative_names_only():
    sources = [path.read_text() for name, path in MODULES.items() if name.startswith("rl_utils.compressed_array")]
    assert len(sources) > 9
    assert not any(re.search(r"^ *(from|import) rl_utils", text, re.M) for text in sources)


def test_no_package_reaches_into_anothers_private_module():
    reached = [
        (name, target)
        for name in MODULES
        for target, _ in imports(name)
        if name.startswith(("rl_utils", "cleanrl")) and re.match(r"rl_utils\.\w+\._[a-z]", target)
        if name.split(".")[1:2] != [target.split(".")[1]]
    ]
    assert reached == []


def test_no_module_reaches_for_anothers_underscore_name():
    reached = []
    for name, path in MODULES.items():
        ours = {here: there for there, here in imports(name) if there.split(".")[0] in MODULES}
        used = list(ours.values())
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
                owner = ours.get(node.value.id) or ("rl_utils.run.Run" if node.value.id == "run" else None)
                used += [f"{owner}.{node.attr}"] if owner else []
        reached += [(name, full) for full in used if re.search(r"\._[a-zA-Z]\w*$", full) and full not in MODULES]
    public = "._make", "._fields"  # These are NamedTuple's.
    assert [(name, full) for name, full in reached if not full.endswith(public)] == []


def test_rl_utils_names_no_scripts_flag():
    pattern = re.compile(r"learning.starts|--epochs|cleanrl[-_]frames|\[\"buffer\"\]|\bDDPG\b|Rainbow")
    plumbing = r"rl_utils\.(run|cli|flags|models|evaluation|envs|checkpoint|hardware|layers|buffer_state|_files)"
    assert [name for name in MODULES if re.match(plumbing, name) and pattern.search(MODULES[name].read_text())] == []


@pytest.mark.slow
def test_what_a_pasted_buffer_imports_brings_no_flags_runs_or_hub():
    program = (
        "import sys, rl_utils.buffer_state, rl_utils.errors, rl_utils.transitions, rl_utils.hardware, rl_utils.rows,"
        "rl_utils.datasets; print(*sys.modules)"
    )
    loaded = set(python("-c", program).stdout.split())
    assert "rl_utils.compressed_array" in loaded
    assert not loaded & {"rl_utils.flags", "rl_utils.run", "rl_utils.cli", "rl_utils.huggingface", "tyro"}


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_buffer_uses_only_storage_and_takes_plain_values(name):
    module = SCRIPTS[name].__name__
    origins = {here: there for there, here in imports(module) if there.startswith("rl_utils")}
    tree = ast.parse(MODULES[module].read_text())
    (buffer,) = (node for node in tree.body if isinstance(node, ast.ClassDef) and node.name.startswith("Compressed"))
    names = {node.id for node in ast.walk(buffer) if isinstance(node, ast.Name)}
    assert not names & {"args", "Args", "run"}
    assert all(re.match(STORAGE + r"|rl_utils\.(hardware|datasets)", origins[used]) for used in names & set(origins))

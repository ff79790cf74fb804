"""Imports between dpp's packages run one way."""

import ast

from conftest import ROOT

SOURCE = ROOT / "src" / "dpp"
# A package may import the earlier layers and its own.
LAYERS = [
    {"routing"},
    {"data"},
    {"visualization"},
    {"models"},
    {"checkpoints"},
    {"inference", "tracking"},
    {"evaluation"},
    {"training"},
    {"studies"},
    {"onnx_export"},
    {"annotation"},
    {"cli"},
]
RANKS = {package: rank for rank, layer in enumerate(LAYERS) for package in layer}
# A model family states its presets and its losses in these modules' terms.
FAMILY_IMPORTS = (
    "dpp.checkpoints.coco_classes",
    *(
        f"dpp.training.{name}"
        for name in ("auto_config", "losses", "matcher", "recipe", "run_config", "targets")
    ),
)


def iterate_imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_package_has_a_layer():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == RANKS.keys()


def test_imports_run_one_way():
    violations = [
        f"{path.relative_to(SOURCE)} imports {name}"
        for package, rank in RANKS.items()
        for path in (SOURCE / package).rglob("*.py")
        for name in iterate_imports(path)
        if name.startswith("dpp.")
        and RANKS.get(name.split(".")[1], rank) > rank
        and not (package == "models" and name.startswith(FAMILY_IMPORTS))
    ]
    assert violations == []

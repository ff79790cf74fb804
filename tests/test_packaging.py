import tomllib

from conftest import ROOT


def test_slim_requirements_are_among_the_full_distributions():
    full, slim = (
        tomllib.loads((ROOT / directory / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        for directory in (".", "slim")
    )
    assert set(slim["dependencies"]) < set(full["dependencies"])
    assert slim["optional-dependencies"]["video"] == full["optional-dependencies"]["video"]
    assert (slim["scripts"], slim["requires-python"]) == (full["scripts"], full["requires-python"])

"""Adds ../src/dpp to the wheel. Hatch's own file selection cannot leave the project's directory."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SourceHook(BuildHookInterface):
    def initialize(self, version, build_data):
        source = Path(self.root).parent / "src"
        for path in (source / "dpp").rglob("*"):
            # The bundled weights need PyTorch.
            if path.is_file() and path.suffix not in (".pyc", ".safetensors"):
                build_data["force_include"][str(path)] = path.relative_to(source).as_posix()

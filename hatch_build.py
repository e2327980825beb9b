"""Stops a build from a checkout whose symlinks were written as plain files."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class RequireLinkedFolders(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, object]) -> None:
        for name in ("flows", "tasks", "configs"):
            if not (Path(self.root) / "agem" / name).is_dir():
                raise RuntimeError(
                    f"agem/{name} must be a symlink to ../{name}. Clone again with `git clone -c core.symlinks=true`."
                )

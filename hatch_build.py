"""Compiles the native kernels for a wheel or an editable install. It installs without them too."""

import contextlib
import runpy
import sysconfig
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class Hook(BuildHookInterface):
    def initialize(self, version, build_data):
        build = runpy.run_path(str(Path(self.root, "lampjax/kernels/native/build.py")))["build"]
        with contextlib.suppress(OSError):  # The source folder may be read-only.
            if build():
                system = sysconfig.get_platform().replace("-", "_").replace(".", "_")
                build_data.update(pure_python=False, tag=f"py3-none-{system}")

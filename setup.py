"""Builds the extension with CMake and Ninja. Everything else is in pyproject.toml."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name)).resolve().parent
        configure = [
            *("-S", Path(__file__).parent, "-B", self.build_temp, "-G", "Ninja"),
            # The cache would name the tools of an earlier, since deleted, build environment.
            "--fresh",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
            *shlex.split(os.environ.get("CMAKE_ARGS", "")),
        ]
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(
    ext_modules=[Extension("gcdm_fast.ops.backends._native", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)

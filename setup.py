"""cffi builds its extensions through a setuptools keyword that pyproject.toml cannot express."""

from setuptools import setup

setup(cffi_modules=["native/build.py:builder", "perf/native/build.py:builder"])

"""Builds the optional compiled module. All other settings are in setup.cfg."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension("tfmpload.samples._speedups", ["tfmpload/samples/_speedups.c"], optional=True)
    ]
)

"""Fixtures that import and submit the programs of `tests/programs`."""

import importlib.util

import pytest

from support.paths import PROGRAMS


def _module(name):
    spec = importlib.util.spec_from_file_location(name, PROGRAMS / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def fsdp():
    return _module("fsdp")


@pytest.fixture(scope="session")
def staged():
    return _module("staged")


@pytest.fixture(scope="session")
def contrastive():
    return _module("contrastive")


@pytest.fixture(scope="session")
def streamed():
    return _module("streamed")


@pytest.fixture(scope="session")
def submit():
    def submit(cluster, program, steps, **fields):
        return cluster.submit({"program": program, "steps": steps, "workdir": PROGRAMS} | fields)

    return submit

"""Fixtures for tests of hosts with accelerators, which must never reach a real cloud."""

import os

import pytest

from podyard_executor import hardware
from podyard_executor.settings import ExecutorSettings
from support.hardware import MetadataService


@pytest.fixture
def metadata():
    with MetadataService() as service:
        yield service


@pytest.fixture
def no_real_cloud(monkeypatch, metadata):
    """Even a test that gives no address reaches only the mock, and libtpu asks nobody."""
    for name in list(os.environ):
        if name.startswith(("TPU_", "MEGASCALE_", "CUDA_", "XLA_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    monkeypatch.setenv("GCE_METADATA_IP", metadata.address)
    monkeypatch.setenv("GCE_METADATA_HOST", metadata.address)


@pytest.fixture
def root(tmp_path):
    return tmp_path / "root"


@pytest.fixture
def discover(tmp_path, root):
    def discover(**settings):
        (folder := tmp_path / "executor").mkdir(exist_ok=True)
        return hardware.discover(ExecutorSettings("", "here", folder, sysroot=root, **settings))

    return discover

import os
import shutil

import pytest

from support.paths import ROOT


def tool(name):
    """A program that `make install` does not bring. CI must have it; elsewhere it is optional."""
    path = os.pathsep.join([str(ROOT / ".tools/bin"), os.environ["PATH"]])
    if found := shutil.which(name, path=path):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

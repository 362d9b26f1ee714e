"""Wheels and uv projects that tests make as they run, so that they need no package index."""

import subprocess
import sys
import zipfile

import uv

from support.cluster import write_files


def make_wheel(folder, number, needs="numpy", name="lucky", version="1"):
    """A package with one module of its name, whose `NUMBER` is `number`."""
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{name}.py": f"NUMBER = {number}",
        f"{info}/METADATA": metadata + (f"Requires-Dist: {needs}\n" if needs else ""),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/RECORD": "",
    }
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)


def make_project(folder, needs, python=sys.executable, offline=True, more=""):
    """Write a pyproject.toml, and have uv lock it. Offline, its wheels are those in `wheels`."""
    version = subprocess.check_output([python, "-V"], text=True).split()[1]
    settings = '[tool.uv]\nno-index = true\nfind-links = ["wheels"]\n' if offline else ""
    project = f'[project]\nname = "study"\nversion = "1"\nrequires-python = "=={version}"\n'
    write_files(folder, {"pyproject.toml": f"{project}dependencies = {needs!r}\n{more}{settings}"})
    subprocess.run([uv.find_uv_bin(), "lock", "-q", "--python", python], cwd=folder, check=True)
    return folder

import pytest

from podyard.submission_checks import check_package_files, remarks, with_secrets
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from support.cluster import write_files


@pytest.mark.parametrize(
    ("command", "words"),
    [
        (("python", "a.py", "--out=$HOME/x"), "$HOME stays as it is written"),
        (("python", "a.py", "${out}"), "$out stays as it is written"),
        (("bash", "run.sh", "$HOME"), "$HOME stays as it is written"),
        (("python", "a.py", "$TOKEN"), "anyone on a host can see a command line"),
        (("sh", "-c", "python a.py $TOKEN"), "may put $TOKEN on a command line"),
        (("env", "A=1", "/bin/bash", "-lc", "echo $HOME"), None),
        (("awk", "{print $1}", "costs $5"), None),
    ],
)
def test_a_variable_that_no_shell_will_expand_is_pointed_out(command, words):
    found = list(remarks(JobSpec(command=command, secrets=("TOKEN",)), {"TOKEN": "t"}))
    assert [words in remark for remark in found] == ([True] if words else [])


def test_the_submitters_value_of_a_secret_outranks_the_one_in_the_job():
    spec = JobSpec(command=("a",), secrets=("A", "B"), env={"A": "$A", "B": "old"})
    assert with_secrets(spec, {"A": "new", "C": "other"}).env == {"A": "new", "B": "old"}


def test_files_that_the_hosts_would_lack_are_named(tmp_path):
    write_files(tmp_path, {"pyproject.toml": "", "a.txt": "-r b.txt", "b.txt": "flax"})
    project = JobSpec(command=("a",), project=True, workdir=str(tmp_path))
    with pytest.raises(InvalidInput, match=r"has no uv\.lock; run `uv lock`"):
        check_package_files(project, {"pyproject.toml"})
    write_files(tmp_path, {"uv.lock": ""})
    with pytest.raises(InvalidInput, match=r"uv\.lock is ignored"):
        check_package_files(project, {"pyproject.toml"})
    listed = JobSpec(command=("a",), requirement_files=("a.txt",), workdir=str(tmp_path))
    with pytest.raises(InvalidInput, match=r"b\.txt is ignored"):
        check_package_files(listed, {"a.txt"})

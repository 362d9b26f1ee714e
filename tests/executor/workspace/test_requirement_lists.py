import pytest

from podyard_executor.workspace.requirements import RequirementList
from podyard_proto.parsing import InvalidInput
from support.cluster import write_files

TEXT = "# ours\nflax==1 \\\n  --hash=sha256:ab\n-e ./lib[x]  # local\n-r more/a.txt\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_are_read_in_as_pip_would_read_them(tmp_path, encoding, newline):
    (tmp_path / "r.txt").write_text(TEXT, encoding, newline=newline)
    files = {"a.txt": "-c b.txt\n-f wheels\ngrain", "b.txt": "numpy<3", "wheels/w.whl": ""}
    write_files(tmp_path / "more", files)
    listed = RequirementList.read(["optax", "-r r.txt"], tmp_path)
    hashed = "flax==1   --hash=sha256:ab"
    assert listed.wanted == ["optax", hashed, "./lib[x]", "-f more/wheels", "grain"]
    assert listed.constraints == ["numpy<3"]
    assert listed.local_paths == ["./lib", "more/wheels"]


@pytest.mark.parametrize(("text", "words"), [("-r r.txt", "includes itself"), ("-r no", "No such")])
def test_a_bad_include_is_named(tmp_path, text, words):
    (tmp_path / "r.txt").write_text(text)
    with pytest.raises(InvalidInput, match=words):
        RequirementList.read(["-r r.txt"], tmp_path)

"""The generator and its checks. Whether the files are current is for `make check-schemas`."""

import copy
import json

import jsonschema
import pytest

from generate_schemas import documents
from generate_schemas.__main__ import main
from generate_schemas.compatibility import breaks


@pytest.fixture(scope="module")
def document():
    return documents.asyncapi()


def test_the_job_schema_takes_what_a_job_may_say_and_no_more():
    jsonschema.Draft7Validator.check_schema(schema := documents.job_schema())
    is_valid = jsonschema.Draft7Validator(schema).is_valid
    job = {"program": "a:b", "estimate": "2h", "grace": 5, "resources": {"memory_gb": "2GB"}}
    assert is_valid(job)
    wrong = [{"stepz": 1}, {"steps": 0}, {"name": "a.b"}, {"resources": {"worker": 1}}]
    assert not [fields for fields in wrong if is_valid(job | fields)]


def field(name, key):
    return lambda schemas: schemas[name]["properties"][key]


def fields(name):
    return lambda schemas: schemas[name]["properties"]


def required(name):
    return lambda schemas: schemas[name]["required"]


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        (fields("JobStatus"), lambda f: f.pop("step"), "JobStatus.step: it is gone"),
        (fields("Progress"), lambda f: f.update(step={"type": "string"}), "lacks string"),
        (fields("WorkerStatus"), lambda f: f.pop("pid"), "workers[].pid: it is gone"),
        (field("JobStatus", "state"), lambda f: f["enum"].append("new"), "values have changed"),
        (required("Accepted"), lambda names: names.remove("job_id"), "only one side requires"),
        (required("Submit"), lambda names: names.append("request_id"), "only one side requires"),
        (field("Scale", "workers"), lambda f: f.update(maximum=8), "maximum has changed"),
        (field("WrittenJobSpec", "priority"), lambda f: f["enum"].pop(), "values have changed"),
        (field("WrittenJobSpec", "retries"), lambda f: f.update(default=3), "default has changed"),
        (fields("StateChanged"), lambda f: f.pop("reason"), "[StateChanged].reason: it is gone"),
        (field("Freed", "type"), lambda f: f.update(enum=["Let"]), "Freed is gone"),
        (fields("JobStatus"), lambda f: f.update(new={"type": "string"}), None),
        (required("JobStatus"), lambda names: names.append("step"), None),
        (required("Scale"), lambda names: names.remove("workers"), None),
        (field("WrittenElastic", "policy"), lambda f: f["enum"].append("new"), None),
    ],
)
def test_a_change_is_refused_only_if_it_would_break_a_program(document, part, change, message):
    changed = copy.deepcopy(document)
    change(part(changed["components"]["schemas"]))
    found = breaks(document, changed)
    assert message in "\n".join(found) if message else found == []


def test_events_and_subjects_may_be_added_but_not_taken_away(document):
    older = copy.deepcopy(document)
    del older["channels"]["progress"]
    record = older["channels"]["log.scheduler"]["messages"]["Record"]["payload"]
    record["properties"]["events"]["items"]["anyOf"].pop()
    assert breaks(older, document) == []
    assert len(breaks(document, older)) == 2


def test_the_check_fails_on_a_stale_file_and_on_a_broken_promise(tmp_path):
    assert main("release", tmp_path) == main("check", tmp_path) == []
    (tmp_path / "job.schema.json").write_text("{}")
    assert "job.schema.json is stale" in main("check", tmp_path)[0]
    assert main("write", tmp_path) == main("check", tmp_path) == []

    released = json.loads((tmp_path / "released.json").read_text())
    released["components"]["schemas"]["Accepted"]["properties"]["was"] = {"type": "string"}
    (tmp_path / "released.json").write_text(json.dumps(released))
    for action in ("check", "write", "release"):
        assert "cmd.submit.reply: Accepted.was: it is gone" in main(action, tmp_path)

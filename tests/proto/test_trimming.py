import msgspec

from podyard_proto import limits
from podyard_proto.hosts import Exit, JobReport, WorkerReport
from podyard_proto.trimming import trim_metrics, trim_report, trim_text


def test_long_names_stay_whole_and_apart():
    metrics = {"a" * 300 + str(n): n for n in range(3)}
    assert trim_metrics(metrics) == metrics


def test_the_loss_is_kept_however_many_come_before_it():
    kept = trim_metrics({"x" * 10**6: 0} | {str(n): n for n in range(900)} | {"loss": 1})
    assert list(kept) == ["loss", *map(str, range(499))]


def test_a_cut_text_keeps_both_ends():
    assert trim_text("head" + "x" * 100 + "tail", 15) == "head [...] tail"


def test_any_report_can_be_stored_and_says_what_is_missing():
    text = "\x01\udc80" * 10**5
    worker = WorkerReport(
        1, metrics={f"{n:01000}": 0 for n in range(600)}, exit=Exit("error", text)
    )
    huge = JobReport("j", max_devices=2**40, warnings={"a": text}, worker=worker, save_error=text)
    report = trim_report(huge)
    data = msgspec.json.encode(report)
    assert len(data) < limits.RECORD_BYTES // 4
    assert msgspec.json.decode(data, type=JobReport) == report == trim_report(report)
    assert "shows 65 of the job's 600 metrics" in report.warnings["metrics"]

from podyard.cli.web.charts import StepMark, named_marks


def test_marks_are_named_only_where_their_names_do_not_collide():
    steps = {"checkpoint": 1400, "restart": 1525, "resize": 1600}
    marks = [StepMark(kind, step, kind) for kind, step in steps.items()]

    def named(*curve):
        return [mark.kind for mark in named_marks(marks, curve)]

    assert named(1, 2633) == ["restart"]
    assert named(1300, 1700) == ["restart", "resize"]
    assert named(1550, 2633) == ["resize"]
    assert named() == []

from podyard.cli.describe import goodput_lines
from podyard_proto.accounting import Goodput


def shares(goodput):
    return [line.split()[:2] for line in goodput_lines(goodput).splitlines()]


def test_a_part_of_the_goodput_is_left_out_only_if_it_is_both_short_and_a_small_share():
    brief = Goodput(productive_s=0.12, startup_s=0.04)
    assert shares(brief) == [["75%", "productive"], ["25%", "start-up"]]
    long = Goodput(productive_s=1000, startup_s=0.04, compile_s=2)
    assert shares(long) == [["100%", "productive"], ["0%", "compile"]]

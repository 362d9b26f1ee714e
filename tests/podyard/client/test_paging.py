from podyard.client.paging import pages
from podyard_proto.job_verbs import JobList, Jobs
from podyard_proto.storage_verbs import LogPage, Logs


class Replies:
    """Answers with the given pages, and notes what was asked."""

    def __init__(self, *replies):
        self.left, self.asked = list(replies), []

    async def request(self, verb, message, reply_type, timeout):
        self.asked.append(message)
        return self.left.pop(0)


async def test_a_list_is_read_with_the_same_filter_until_there_is_no_cursor():
    replies = [JobList(jobs=(), cursor=7), JobList(jobs=(), cursor=None)]
    service, first = Replies(*replies), Jobs(states=("running",))
    assert [page async for page in pages(service, "jobs", first, JobList)] == replies
    assert service.asked == [first, Jobs(7, states=("running",))]


async def test_a_stream_is_read_until_there_is_no_more_or_the_limit_is_reached():
    replies = [LogPage(lines=(), cursor=n, more=n < 3) for n in (1, 2, 3, 4)]
    for at_most, count in (None, 3), (2, 2):
        found = pages(Replies(*replies), "logs", Logs("job", 0), LogPage, at_most=at_most)
        assert [page async for page in found] == replies[:count]

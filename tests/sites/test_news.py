"""What a site logs of the others."""

from gradopt_jax.sites.ledger import Header, Ledger, PostId
from gradopt_jax.sites.news import News

# By round, the incarnation of "b" and whether its post is its last, or None if it does not post.
ROUNDS = [None, (1, 0), (1, 0), None, None, (1, 0), (2, 0), (2, 1), None]


def test_each_change_is_logged_once(caplog):
    caplog.set_level("INFO", "gradopt_jax.sites")
    ledger = Ledger()
    news = News("a", ledger, grace=30.0)
    for number, other in enumerate(ROUNDS, start=1):
        posts = [PostId("a", 1, number, number, 0)]
        if other:
            posts.append(PostId("b", other[0], number, number, other[1]))
        record = ledger.next_record(("a", 1), dict.fromkeys(posts, Header(1.0, 1, 1.0)))
        ledger = ledger.after(record)
        for _ in range(2):
            news.of_rounds(ledger, overdue={"b"} if number == 3 else set())
    assert [x.removeprefix('Site "a": ') for x in caplog.messages] == [
        "it has joined after round 0, which had no other site.",
        'as of round 2, "b" has joined.',
        'round 4 waits up to 30 s for "b".',
        'as of round 4, "b" did not post in time, so rounds no longer wait for it.',
        'as of round 6, "b" is back.',
        'as of round 7, "b" has restarted.',
        'as of round 8, "b" has left.',
    ]

"""What a site logs of the others."""

from gradopt_jax.sites import news
from gradopt_jax.sites.ledger import Header, Ledger, PostId

# By round, the incarnation of "b" and whether its post is its last, or None if it does not post.
ROUNDS = [None, (1, 0), (1, 0), None, None, (1, 0), (2, 0), (2, 1), None]


def test_each_change_is_logged_once(caplog):
    caplog.set_level("INFO", "gradopt_jax.sites")
    ledger = Ledger()
    for number, other in enumerate(ROUNDS, start=1):
        posts = [PostId("a", 1, number, number, 0)]
        if other:
            posts.append(PostId("b", other[0], number, number, other[1]))
        record = ledger.next_record(("a", 1), dict.fromkeys(posts, Header(1.0, 1, 1.0)))
        before, ledger = ledger, ledger.after(record)
        news.of_rounds("a", before, ledger)
        news.of_rounds("a", ledger, ledger)
    assert caplog.messages == [
        'Site "a", round 2: "b" has joined.',
        'Site "a", round 4: "b" did not post in time, so rounds no longer wait for it.',
        'Site "a", round 6: "b" is back.',
        'Site "a", round 7: "b" has restarted.',
        'Site "a", round 8: "b" has left.',
    ]

import pytest
from site_runs import START, kill

import gradopt_jax as gx
from gradopt_jax.sites import member


@pytest.fixture
def join(tmp_path, monkeypatch):
    """Makes sites that post on every step, and ends their threads afterwards."""
    monkeypatch.setattr(member.Terms, "patience", 1.0)
    made = []

    def site(name, params=START, **options):
        made.append(gx.Site(tmp_path, name, params, **{"sync_every": 1, "grace": 20} | options))
        return made[-1]

    yield site
    for each_site in made:
        kill(each_site)

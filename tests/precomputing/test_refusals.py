"""Runs that would keep stale results, or delete good ones, raise before they write."""

import pytest

import latentpipes as lp
from tests.precomputing.tools import assert_holds, clips, double, doubled, files_in, run, stored
from tests.servers import http_server


def test_prune_after_a_trial_on_a_few_samples_deletes_nothing(data, out):
    run(clips(data), double, out)
    before = files_in(out)
    with pytest.raises(lp.RecipeError, match=r"10 samples.*only 4.*without prune"):
        run(clips(data).take(4), double, out, prune=True)
    assert files_in(out) == before
    run(clips(data).take(4), double, out)
    assert run(clips(data).take(4), double, out, prune=True).pruned == 6
    assert len(stored(out)) == 4


def test_a_server_without_versions_needs_consent_to_compare_sizes(data, out):
    def remote(**options):
        return lp.list_files(server.url, "*.npy", to="clip", **options).load_numpy("clip").select("clip")

    with http_server(data, versions=False) as server:
        with pytest.raises(lp.RecipeError, match=r"000\.npy.*ETag.*compare"):
            run(remote(), double, out)
        run(remote(storage_options={"compare": "size"}), double, out)
    assert_holds(out, doubled(data))

"""The sample definitions, sent over HTTP."""

from pathlib import Path

import pytest

SAMPLES = Path(__file__).parents[1] / "operator" / "definitions"


def post(api, name, path="definitions"):
    return api.post(path, content=(SAMPLES / name).read_bytes(), headers={"content-type": "application/json"})


def test_exports_and_a_file_from_windows_let_their_users_in(own_api):
    api = own_api(workers=1)
    for name, user, vhost in (
        ("export-3.5-md5.json", "elder", "v35"),
        ("export-3.8-mirrored.json", "warden", "v38"),
        ("handwritten.json", "scribe", "/hand"),
        ("windows-bom.json", "bom", "vbom"),
    ):
        assert post(api, name).status_code == 204
        assert api.node.connect(user, f"{user}-secret", vhost).is_open


def test_one_vhosts_export_goes_into_the_vhost_in_the_path(api, vhost):
    assert post(api, "one-vhost.json", f"definitions/{vhost}").status_code == 204
    assert api.read(f"queues/{vhost}/crates")["policy"] == "ttl"
    assert len(api.read(f"bindings/{vhost}/e/yard/q/crates")) == 1


@pytest.mark.parametrize(
    ("name", "cause"), [("bad-missing-vhost.json", "not-declared"), ("bad-syntax.json", "line 4")]
)
def test_a_bad_file_gets_400_and_makes_nothing(api, name, cause):
    response = post(api, name)
    assert (response.status_code, cause in response.json()["reason"]) == (400, True)
    assert api.get("users/stray").status_code == 404

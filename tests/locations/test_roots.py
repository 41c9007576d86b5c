import pytest
from batchyard.locations.listing import list_files
from batchyard.locations.roots import Roots
from batchyard.locations.urls import LocationError

ROOTS = ["/data/team", "s3://bucket/team/", "file:///mnt/a%20b", "hf://datasets/team"]


@pytest.mark.parametrize(
    ("url", "meant"),
    [
        ("/data/team", "/data/team"),
        ("file:///data/team/./a//b/", "/data/team/a/b"),
        ("/data/team/**/*.csv", "/data/team/**/*.csv"),
        ("/mnt/a b/c", "/mnt/a b/c"),
        ("S3://bucket/team/a..b/", "s3://bucket/team/a..b"),
        ("s3://bucket/team/%2e%2e/x", "s3://bucket/team/%2e%2e/x"),
        ("hf://datasets/team/corpus@v1/data", "hf://datasets/team/corpus@v1/data"),
    ],
)
def test_a_url_under_a_root_is_allowed(url, meant):
    assert str(Roots(ROOTS).locate(url)) == meant


@pytest.mark.parametrize(
    "url",
    [
        *[
            "/data",
            "/data/team2/a",
            "/data/team.bak",
            "/data/Team/a",
            "data/team/a",
            "~/a",
            "-",
            "/data/team/a\0",
        ],
        *[
            "/data/team/../other",
            "/data/team/a/../b",
            "file:///data/team/%2e%2e/other",
            "file://host/data/team",
        ],
        *["/data/tea?/a", "/data/team*/a", "/data/*/../team", "/data/team/*/../../other", "/data/[t]eam/a"],
        *["s3://bucket", "s3://bucket/team2/a", "s3://bucket2/team/a", "s3://bucket/team*", "s3://*/team/a"],
        *["s3://bucket/team/../other", "s3://bucket/team//a", "s3://bucket@other/team/a", "s3://data/team/a"],
        *[
            "s3://bucket/team?endpoint_override=other",
            "/bucket/team/a",
            "hf://datasets/team2/a",
            "gs://bucket/team",
        ],
    ],
)
def test_any_other_url_is_refused(url):
    with pytest.raises(LocationError) as caught:
        Roots(ROOTS).locate(url)
    assert caught.value.code in ("url_not_allowed", "invalid_url")


def test_with_no_root_nothing_is_allowed(tmp_path):
    with pytest.raises(LocationError, match="BATCHYARD_STORAGE_ROOTS"):
        Roots([]).locate(str(tmp_path))


@pytest.mark.parametrize("root", ["data", "/data/*", "/data/../etc", "s3://", "https://example.com/a"])
def test_a_root_that_could_mean_more_than_it_says_is_refused(root):
    with pytest.raises(LocationError):
        Roots([root])


@pytest.fixture
def root(tmp_path):
    for name in ("root/in/1.csv", "outside/secret.csv"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("text\na\n")
    return tmp_path / "root"


@pytest.mark.parametrize("target", ["../../outside", "../../outside/secret.csv", "../../outside/missing.csv"])
@pytest.mark.parametrize("url", ["in/link.csv", "in/link.csv/new/", "in/link.csv/*", "in", "*/*", "**/l*"])
def test_a_link_that_leads_out_is_refused_however_it_is_reached(root, target, url):
    (root / "in/link.csv").symlink_to(target)
    roots = Roots([str(root)])
    with pytest.raises(LocationError) as caught:
        list_files([roots.locate(f"{root}/{url}")], roots.check)
    assert caught.value.code == "url_not_allowed"
    assert "secret" not in caught.value.message


def test_links_that_stay_inside_are_followed_and_the_root_may_be_one(root, tmp_path):
    (tmp_path / "mount").symlink_to(root)
    (root / "latest").symlink_to("in")
    roots = Roots([f"{tmp_path}/mount"])
    for url in (f"{tmp_path}/mount/latest", f"{root}/latest"):
        assert [file.location.name for file in list_files([roots.locate(url)], roots.check).files] == [
            "1.csv"
        ]

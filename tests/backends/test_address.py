import pytest

from backends.address import Address


@pytest.mark.parametrize(
    ("url", "root"),
    [
        ("http://gpu:8000", "http://gpu:8000"),
        ("http://gpu:8000/", "http://gpu:8000"),
        (" HTTP://GPU:8000/v1/ ", "http://gpu:8000"),
        ("https://gpu:443/team/a/v1", "https://gpu/team/a"),
        ("http://[::1]:8000/v1", "http://[::1]:8000"),
    ],
)
def test_the_usual_spellings_give_one_root(url, root):
    assert Address.parse(url).root == root
    assert Address.parse(url).tag == Address.parse(root).tag


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("gpu:8000", "must start with"),
        ("http://gpu:port", "malformed"),
        ("http://me:secret@gpu", "no credentials"),
        ("http://gpu/v1/chat/completions", "names a route"),
    ],
)
def test_a_url_that_cannot_work_is_explained(url, message):
    with pytest.raises(ValueError, match=message):
        Address.parse(url)

"""A server's address, however it was copied."""

import pytest

from evalkit.client.probe import Address


@pytest.mark.parametrize(
    ("typed", "chat"),
    [
        ("http://h:1", "http://h:1/v1/chat/completions"),
        ("h:1/v1", "http://h:1/v1/chat/completions"),
        ("http://h:1/v1/", "http://h:1/v1/chat/completions"),
        ("http://h:1/v1/chat/completions", "http://h:1/v1/chat/completions"),
        ("http://h:1/api/chat", "http://h:1/v1/chat/completions"),
        ("https://h/api/v1", "https://h/api/v1/chat/completions"),
        ("https://h/api/v3/chat/completions?v=2", "https://h/api/v3/chat/completions?v=2"),
    ],
)
def test_a_url_may_end_however_it_was_copied(typed, chat):
    assert str(Address.parse(typed).at("chat/completions")) == chat

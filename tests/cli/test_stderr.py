import threading

from evalkit import stderr


def test_a_silent_command_says_that_it_is_still_working(monkeypatch):
    told, heard = [], threading.Event()
    monkeypatch.setattr(stderr, "_MAX_SILENCE_S", 0.01)
    monkeypatch.setattr(stderr, "tell", lambda line: (told.append(line), heard.set()))
    with stderr.heartbeat():
        assert heard.wait(60)
    assert told[0].startswith("  still working, ")

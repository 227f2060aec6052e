import re
from collections import Counter


def rows_in(call):
    """The queue's rows that a request asks about. The panel's own items are not among them."""
    asked = [message["content"] for message in call.body["messages"] if message["role"] == "user"][
        -1
    ]
    return [int(number) - 100 for number in re.findall(r"item (\d{3,}) waits", asked)]


def times_sent(server):
    return Counter(row for call in server.calls for row in rows_in(call))

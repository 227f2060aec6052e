"""A server's address, however the user ended it."""

import ipaddress
from dataclasses import dataclass

from yarl import URL

from evalkit.errors import InputError


@dataclass(frozen=True)
class Address:
    root: URL
    api_prefix: str  # from the root to the OpenAI-style routes

    @classmethod
    def parse(cls, text: str) -> "Address":
        text = text.strip()
        try:
            url = URL(text if "://" in text else f"http://{text}")
        except ValueError:
            url = URL()
        # Without a scheme only HOST:PORT is taken for an address; a bare word is a slip.
        typed_in_full = "://" in text or url.explicit_port is not None
        if url.scheme not in ("http", "https") or not url.host or not typed_in_full:
            raise InputError(f"{text!r} is not an address like http://127.0.0.1:8000, or embedded")
        path = url.path.rstrip("/")
        api = path.removesuffix("/chat/completions")
        root = api.removesuffix("/v1").removesuffix("/api/chat").removesuffix("/api")
        if api.endswith("/api/v1"):
            root = api.removesuffix("/v1")
        prefix = "" if api != path and not api.endswith("/v1") else "/v1"
        return cls(url.with_path(root if prefix else api, keep_query=True), prefix)

    def at(self, route: str) -> URL:
        """The address of a route. One without a leading slash is an OpenAI-style route."""
        if not route.startswith("/"):
            route = f"{self.api_prefix}/{route}"
        return self.root.with_path(self.root.path.rstrip("/") + route, keep_query=True)

    @property
    def host(self) -> str:
        return self.root.host or ""

    @property
    def port(self) -> int:
        return self.root.port or 80

    @property
    def on_this_machine(self) -> bool:
        try:
            number = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return number.is_loopback or number.is_unspecified

    def __str__(self) -> str:
        return str(self.root.with_user(None).with_query(None))

"""A server's address, however the user ended it."""

import ipaddress
import re
from dataclasses import dataclass

from yarl import URL

from evalkit.errors import InputError

_VERSIONED = re.compile(r"/v\d+[a-z\d]*(/|$)")
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")


@dataclass(frozen=True)
class Address:
    root: URL
    api_prefix: str  # from the root to the OpenAI-style routes
    is_a_guess: bool = False  # the prefix was neither typed nor ruled out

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
        if api.endswith("/v1"):
            return cls(url.with_path(root, keep_query=True), "/v1")
        if api != path or _AZURE_DEPLOYMENT.search(api):
            return cls(url.with_path(api, keep_query=True), "")
        if _VERSIONED.search(api):
            return cls(url.with_path(api, keep_query=True), "", is_a_guess=True)
        return cls(url.with_path(root, keep_query=True), "/v1", is_a_guess=True)

    @property
    def otherwise(self) -> "Address":
        """With the other guess at its prefix."""
        return Address(self.root, "" if self.api_prefix else "/v1")

    @property
    def deployment(self) -> str | None:
        """Azure names the model in the address."""
        found = _AZURE_DEPLOYMENT.search(self.root.path)
        return found[1] if found else None

    def at(self, route: str) -> URL:
        """The address of a route. One without a leading slash is an OpenAI-style route."""
        route, _, query = route.partition("?")
        if not route.startswith("/"):
            route = f"{self.api_prefix}/{route}"
        url = self.root.with_path(self.root.path.rstrip("/") + route, keep_query=True)
        return url.extend_query(URL(f"?{query}").query) if query else url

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

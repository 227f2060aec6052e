"""Parsing a server's address, which may end in /v1, in a chat route, or in neither."""

import ipaddress
import re
from dataclasses import dataclass

from yarl import URL

from evalkit.errors import InputError

_VERSIONED = re.compile(r"/v\d+[a-z\d]*(/|$)")
_AZURE_DEPLOYMENT = re.compile(r"/openai/deployments/([^/]+)$")


@dataclass(frozen=True)
class Address:
    """A server's root URL, and the prefix of its OpenAI-style routes."""

    root: URL
    api_prefix: str  # from the root to the OpenAI-style routes
    is_a_guess: bool = False  # the prefix was neither typed nor ruled out

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Parse a URL or HOST:PORT, or raise `InputError`."""
        text = text.strip()
        try:
            url = URL(text if "://" in text else f"http://{text}")
        except ValueError:
            url = URL()
        # Without a scheme only HOST:PORT is taken for an address; a bare word is a typo.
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
        """The same address with the other possible prefix: /v1, or none."""
        return Address(self.root, "" if self.api_prefix else "/v1")

    @property
    def deployment(self) -> str | None:
        """The Azure deployment in the address, which names the model; or None."""
        found = _AZURE_DEPLOYMENT.search(self.root.path)
        return found[1] if found else None

    def at(self, route: str) -> URL:
        """Return a route's URL. A route without a leading slash is an OpenAI-style one."""
        route, _, query = route.partition("?")
        if not route.startswith("/"):
            route = f"{self.api_prefix}/{route}"
        url = self.root.with_path(self.root.path.rstrip("/") + route, keep_query=True)
        return url.extend_query(URL(f"?{query}").query) if query else url

    @property
    def host(self) -> str:
        """The host name or IP address."""
        return self.root.host or ""

    @property
    def port(self) -> int:
        """The port, or the scheme's default."""
        return self.root.port or 80

    @property
    def on_this_machine(self) -> bool:
        """Whether the host is localhost, a loopback address or the unspecified address."""
        try:
            number = ipaddress.ip_address(self.host)
        except ValueError:
            return self.host == "localhost"
        return number.is_loopback or number.is_unspecified

    def __str__(self) -> str:
        return str(self.root.with_user(None).with_query(None))

"""What gateways and proxies say about a reply."""

from collections.abc import Mapping

_CACHE_STATUS = (
    "x-cache",
    "x-cache-status",
    "cf-cache-status",
    "cf-aig-cache-status",
    "helicone-cache",
    "x-openrouter-cache-status",
    "x-portkey-cache-status",
)


def is_cache_hit(headers: Mapping[str, str]) -> bool:
    """The headers' names must match in any case."""
    if "x-litellm-cache-key" in headers:
        return True
    return any("hit" in headers[name].lower() for name in _CACHE_STATUS if name in headers)

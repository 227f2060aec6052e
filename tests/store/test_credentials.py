"""Credentials, and the settings that only sound like them."""

import pytest

from evalkit.store.secrets import is_credential

CREDENTIALS = """clientSecret hfToken HF_TOKEN apiKey APIKey X-Api-Key api_key_2 TOKEN_PROD
authtoken Authorization Proxy-Authorization sig key --api-key AWS_ACCESS_KEY_ID
REDIS_CACHE_PASSWORD CACHE_API_KEY dbPassword Ocp-Apim-Subscription-Key sessionToken Cookie"""
SETTINGS = """thinking_token_budget prompt_cache_key promptCacheKey stop_token_ids max_tokens
--max-num-batched-tokens eos_token tokenizer monkey keep_alive author routing_key token_healing"""


@pytest.mark.parametrize("name", CREDENTIALS.split())
def test_a_credential_is_known_by_its_name_in_any_style(name):
    assert is_credential(name, "hunter2")


@pytest.mark.parametrize("name", SETTINGS.split())
def test_a_setting_is_not(name):
    assert not is_credential(name, "sentiment")


def test_a_small_number_is_a_credential_only_where_the_name_ends_in_one():
    assert not is_credential("draft_token_window", "512")
    assert is_credential("--token", "512")

"""The figures of one backend, prompt length and number of users, in a decode run."""

from evalkit.analysis.backends import ScoredBackend
from evalkit.analysis.figures import DecodeFigures
from evalkit.analysis.metrics import (
    cached_share,
    mean,
    quantile,
    quantile_over_passes,
    shared_figures,
    total,
)
from evalkit.analysis.rates import wall_s
from evalkit.analysis.scoring import MAX_TOKENS_PER_CHUNK, ScoredPass, generation_s
from evalkit.analysis.statistics import log_t_interval, mean_rate
from evalkit.store.facts import Response
from evalkit.task.decode import DecodeVariant

# The end-of-text token, and the bytes of a rare character, make no chunk of their own.
_MAX_CHUNKLESS_TOKEN_SHARE = 0.03


def length_name(prompt_tokens: int) -> str:
    """Return the name of a prompt length, as tables show it."""
    return f"{prompt_tokens:,} tokens"


def decode_figures(backend: ScoredBackend, passes: list[ScoredPass]) -> DecodeFigures:
    """Compute one decode condition's figures, with t intervals on the logs of its pass rates."""
    fresh = [[r for r in scored.answered if r.phase == "fresh"] for scored in passes]
    cached = [[r for r in scored.answered if r.phase == "cached"] for scored in passes]
    decoded = [response for group in cached for response in group]
    variant = passes[0].variant
    assert isinstance(variant, DecodeVariant)
    length = variant.prompt_tokens
    figures = DecodeFigures(
        **shared_figures(backend, passes),
        workload=length_name(length),
        prompt_tokens=length,
        measured_prompt_tokens=quantile((r.prompt_tokens for group in fresh for r in group), 0.5),
        cached_share=cached_share(decoded),
        server_tokens_per_s_per_user=mean(
            r.output_tokens / r.server_decode_s
            for r in decoded
            if r.output_tokens and r.server_decode_s
        ),
    )
    figures.ttft_p50_s, figures.ttft_p50_s_ci = quantile_over_passes(fresh, "first_token_s", 0.5)
    per_user = [mean(map(_decode_rate, group)) for group in cached]
    if all(per_user):
        rates = [rate or 0.0 for rate in per_user]
        # A user whose request failed decoded nothing, so it is not multiplied in.
        totals = [rate * len(group) for rate, group in zip(rates, cached, strict=True)]
        figures.pass_rates = {
            scored.round: rate for scored, rate in zip(passes, totals, strict=True)
        }
        figures.decode_tokens_per_s_per_user = mean_rate(rates)
        figures.decode_tokens_per_s_total = mean_rate(totals)
        figures.decode_tokens_per_s_total_ci = log_t_interval(mean_rate(totals), totals)
    gap_s = quantile((response.median_gap_s for response in decoded), 0.5)
    if gap_s and all(map(_has_one_token_per_chunk, decoded)):
        figures.median_gap_tokens_per_s = 1 / gap_s
    written = [total(response.output_tokens for response in group) for group in fresh]
    if all(written):
        end_to_end = [
            (tokens or 0) / wall_s([r for r in scored.responses if r.phase == "fresh"])
            for tokens, scored in zip(written, passes, strict=True)
        ]
        figures.output_tokens_per_s = mean_rate(end_to_end)
        figures.output_tokens_per_s_ci = log_t_interval(mean_rate(end_to_end), end_to_end)
    return figures


def _decode_rate(response: Response) -> float | None:
    """Return output tokens over the time from first to last token, or None if unreliable."""
    span_s = generation_s(response)
    tokens = response.output_tokens
    if not tokens or span_s <= 0:
        return None
    # An answer that a proxy held back, and then delivered at once, times the proxy.
    few_chunks = tokens > MAX_TOKENS_PER_CHUNK * response.chunks
    few_reads = response.median_gap_s == 0 and span_s < 0.1 * response.latency_s
    if few_chunks or few_reads:
        return None
    return tokens / span_s


def _has_one_token_per_chunk(response: Response) -> bool:
    """Return whether the numbers of tokens and of chunks are about equal."""
    tokens = response.output_tokens or 0
    return abs(tokens - response.chunks) <= 1 + _MAX_CHUNKLESS_TOKEN_SHARE * tokens

-- How much of each class's prompts does the cache serve, and what does a hit save?
select
    class,
    count(*) as requests,
    sum(cached_tokens) / sum(input_tokens) as cached_share,
    median(ttft_us) filter (cached_tokens >= input_tokens / 2) / 1000 as mostly_cached_ttft_p50_ms,
    median(ttft_us) filter (cached_tokens < input_tokens / 2) / 1000 as mostly_new_ttft_p50_ms
from 'traces/*.parquet'
-- Null means that the server did not say.
where cached_tokens is not null and outcome = 'ok'
group by class
order by class;

-- Which requests wait longer for their first output on the candidate, and what do they look like?
select
    id,
    class,
    candidate.input_tokens,
    baseline.cached_tokens as baseline_cached_tokens,
    candidate.cached_tokens as candidate_cached_tokens,
    baseline.ttft_us / 1000 as baseline_ttft_ms,
    (candidate.ttft_us - baseline.ttft_us) / 1000 as added_ttft_ms
from 'baseline.parquet' as baseline
join 'candidate.parquet' as candidate using (id, copy, class)
where not candidate.warmup and candidate.ttft_us > baseline.ttft_us
order by added_ttft_ms desc
limit 20;

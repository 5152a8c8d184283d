-- What is my traffic made of, and how fast is each class served?
select
    class,
    count(*) as requests,
    round(100 * count(*) / sum(count(*)) over (), 1) as percent,
    median(input_tokens) as input_tokens_p50,
    median(output_tokens) as output_tokens_p50,
    quantile_cont(ttft_us, 0.95) filter (outcome = 'ok') / 1000 as ttft_p95_ms,
    quantile_cont(e2e_us, 0.95) filter (outcome = 'ok') / 1000 as e2e_p95_ms
from 'traces/*.parquet'
group by class
order by requests desc, class;

-- When is the load highest? `tailgate convert --since --until` cuts such a stretch out.
select
    date_trunc('minute', arrival at time zone 'UTC') as minute_utc,
    count(*) as requests,
    sum(input_tokens - coalesce(cached_tokens, 0)) as uncached_input_tokens,
    sum(output_tokens) as output_tokens
from 'traces/*.parquet'
group by minute_utc
order by requests desc, minute_utc
limit 10;

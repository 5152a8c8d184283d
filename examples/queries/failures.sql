-- Which requests did not end well, and when?
select
    class,
    outcome,
    status,
    count(*) as requests,
    min(arrival) at time zone 'UTC' as first_utc,
    max(arrival) at time zone 'UTC' as last_utc
from 'traces/*.parquet'
where outcome != 'ok'
group by class, outcome, status
order by requests desc, class;

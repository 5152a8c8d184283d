"""A LiteLLM callback that saves, beside itself, each logging payload and each row that the spend table would get."""

import csv
import json
from pathlib import Path

from litellm.integrations.custom_logger import CustomLogger
from litellm.proxy.spend_tracking.spend_tracking_utils import get_logging_payload

FOLDER = Path(__file__).parent


class Logger(CustomLogger):
    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        row = get_logging_payload(kwargs, response_obj, start_time, end_time)
        with (FOLDER / "spend.csv").open("a", newline="") as file:
            table = csv.DictWriter(file, sorted(row))
            if not file.tell():
                table.writeheader()
            table.writerow(row)
        with (FOLDER / "payloads.jsonl").open("a") as file:
            file.write(json.dumps(kwargs["standard_logging_object"], default=str) + "\n")

    async_log_failure_event = async_log_success_event


logger = Logger()

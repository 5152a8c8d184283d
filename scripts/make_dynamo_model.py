"""Writes the model folder that Dynamo's mocker serves: SmolLM2's tokenizer, and no weights.

Usage: make_dynamo_model.py FOLDER
"""

import json
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

CONTEXT = 262_144
# The model's own template leaves tools and their calls out.
TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CHANGES: dict[str, dict[str, object]] = {
    "config.json": {"max_position_embeddings": CONTEXT},
    "generation_config.json": {},
    "tokenizer.json": {},
    "tokenizer_config.json": {"model_max_length": CONTEXT, "chat_template": TEMPLATE},
}


def main(folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, changes in CHANGES.items():
        original = json.loads(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", name)).read_text())
        (folder / name).write_text(json.dumps(original | changes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

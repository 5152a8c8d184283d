"""The word list and the estimator against real tokenizers."""

import base64
import importlib.util
import json
import pydoc_data.topics
import random
import statistics
import urllib.request
from pathlib import Path

import duckdb
import pytest
import sentencepiece
import tiktoken
from harness import ROOT, recorder, sim
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_THE_HUB = [
    SMOL,
    "openai-community/gpt2",
    "google-t5/t5-small",
    "google-bert/bert-base-uncased",
    "FacebookAI/xlm-roberta-base",
]
LLAMA_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def shipped(package, name):
    return Path(importlib.util.find_spec(package).submodule_search_locations[0], name)


@pytest.fixture(scope="module")
def encoders():
    def from_hub(model):
        tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
        tokenizer.no_truncation()
        return lambda text: tokenizer.encode(text, add_special_tokens=False).ids

    def from_ranks(split, ranks):
        ranks = {base64.b64decode(token): int(rank) for token, rank in ranks}
        return tiktoken.Encoding("", pat_str=split, mergeable_ranks=ranks, special_tokens={}).encode

    tekken = json.loads(shipped("mistral_common", "data/tekken_240911.json").read_text())
    tekken_size = tekken["config"]["default_vocab_size"] - tekken["config"]["default_num_special_tokens"]
    llama = shipped("llama_models", "llama3/tokenizer.model").read_text().splitlines()
    return {
        **{model: from_hub(model) for model in ON_THE_HUB},
        "Llama 3": from_ranks(LLAMA_SPLIT, map(str.split, llama)),
        "Tekken": from_ranks(
            tekken["config"]["pattern"], ((v["token_bytes"], v["rank"]) for v in tekken["vocab"][:tekken_size])
        ),
        "Mistral v1": sentencepiece.SentencePieceProcessor(str(shipped("mistral_common", "data/tokenizer.model.v1"))).encode,
    }


@pytest.mark.quick
def test_every_word_is_one_token_at_the_start_and_in_a_text(encoders):
    words = (ROOT / "src/wire/words.txt").read_text().split()
    text = " ".join(random.Random(1).choices(words, k=20_000))
    for name, encode in encoders.items():
        assert [word for word in words if len(encode(word)) != 1] == [], name
        assert len(encode(text)) == 20_000, name


def recorded_counts(texts, folder, *flags):
    with sim("--speed", 1000) as server, recorder(server.url, folder, *flags) as proxy:
        for text in texts:
            body = json.dumps({"prompt": text, "stream": True, "max_tokens": 1}).encode()
            urllib.request.urlopen(f"{proxy.url}/v1/completions", body).read()
    return [row[0] for row in duckdb.sql(f"select input_tokens from '{folder}/*.parquet' order by arrival").fetchall()]


@pytest.mark.parametrize("kind", ["prose", "code"])
def test_the_estimate_is_within_a_tenth_in_the_median_and_a_tokenizer_is_exact(kind, encoders, tmp_path):
    # Python's manual, and the source of the installed packages.
    sources = sorted(shipped("_pytest", "").glob("*.py"))
    texts = sorted(pydoc_data.topics.topics.values()) if kind == "prose" else [path.read_text() for path in sources]
    texts = [text[:20_000] for text in texts if len(text) > 200]
    estimates = recorded_counts(texts, tmp_path / "estimated")
    for name in (SMOL, "Llama 3", "Tekken"):
        error = statistics.median(
            abs(guess / len(encoders[name](text)) - 1) for guess, text in zip(estimates, texts, strict=True)
        )
        print(f"{kind}, {name}: median error {error:.1%} over {len(texts)} texts")
        assert error < 0.10
    counted = recorded_counts(texts[:10], tmp_path / "counted", "--tokenizer", hf_hub_download(SMOL, "tokenizer.json"))
    assert counted == [len(encoders[SMOL](text)) for text in texts[:10]]

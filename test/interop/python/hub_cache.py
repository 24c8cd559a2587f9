"""What Python's own clients find in a cache, with no network."""

from pathlib import Path

from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer


def snapshot(source, cache):
    return str(Path(hf_hub_download(source, "config.json", cache_dir=cache, local_files_only=True)).parent)


def parameters(source, cache):
    return AutoModelForCausalLM.from_pretrained(source, cache_dir=cache, local_files_only=True).num_parameters()


def tokens(source, text):
    return AutoTokenizer.from_pretrained(source, local_files_only=True).encode(text)

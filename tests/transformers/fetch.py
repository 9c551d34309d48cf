"""Fetch the real T5 that test_t5.py needs, as tests stay off the network: python -m tests.transformers.fetch"""

from pathlib import Path

FOLDER = Path(__file__).parents[2] / ".model_cache/flan-t5-small"

if __name__ == "__main__":
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        hf_hub_download("google/flan-t5-small", name, local_dir=FOLDER)

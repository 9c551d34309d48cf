"""Download all that the tests need, as they stay off the network themselves: python -m tests.fetch"""

from pathlib import Path

from tests.comfyui import fetch as comfyui

MODELS = Path(__file__).parents[1] / ".model_cache"
VAE_FILES = ("config.json", "diffusion_pytorch_model.safetensors")
TEXT_MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
FILES = {
    "google/flan-t5-small": TEXT_MODEL_FILES,
    "HuggingFaceTB/SmolLM2-135M-Instruct": TEXT_MODEL_FILES,
    "stabilityai/sd-vae-ft-mse": VAE_FILES,
    "stabilityai/sdxl-vae": VAE_FILES,
}


def model_folder(repository):
    return MODELS / repository.partition("/")[2]


def main():
    from huggingface_hub import hf_hub_download

    for repository, names in FILES.items():
        for name in names:
            hf_hub_download(repository, name, local_dir=model_folder(repository))
    comfyui.main()


if __name__ == "__main__":
    main()

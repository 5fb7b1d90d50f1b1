"""Fits the decoder's small tail: python -m benchmarks.distil FOLDER… --test FOLDER --out tail.safetensors

The shipped weights were fitted on TensorFlow's flower photographs (CC BY 2.0) and Noto Emoji (Apache-2.0).
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

import tcgan
from tcgan.models.latents.autoencoder import SCALE, load_autoencoder
from tcgan.models.latents.tail import TEACHER, Tail, Trunk

BATCH = 4


def images_of(folder):
    with tempfile.TemporaryDirectory() as scratch:
        dataset = tcgan.prepare(folder, out=Path(scratch, "set"), resolution=128, labels="none", background="white")
        return torch.from_numpy(np.array(dataset.pixels())).permute(0, 3, 1, 2).expand(-1, 3, -1, -1) / 127.5 - 1


def recoloured(image):
    """Flowers alone would leave out greys, blues and faint contrasts."""
    image = image[torch.randperm(3)] if torch.rand(()) < 0.4 else image
    saturation = float(np.random.choice([0, 0.3, 0.6, 1, 1]))
    contrast = float(np.random.choice([0.5, 1, 1, 1.2]))
    return (image.mean(dim=0).lerp(image, saturation) * contrast + 0.15 * torch.randn(())).clamp(-1, 1)


@torch.no_grad()
def examples(images, roughness):
    """Each image's features and the whole decoder's picture. Noise stands for a model's imperfect latents."""
    autoencoder = load_autoencoder()
    decoder = autoencoder.whole_decoder
    trunk = Trunk(autoencoder.network)
    seen = []
    hook = trunk.residuals[-1].register_forward_hook(lambda _, __, x: seen.append(F.group_norm(x, 32).bfloat16()))
    pictures = []
    for image in images:
        latents = autoencoder.encode(image[None])
        latents += roughness * torch.rand(()) ** 2 * torch.randn_like(latents)
        pictures.append(decoder(latents / SCALE).clamp(-1, 1))
    hook.remove()
    return seen, pictures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--test", required=True, help="other images, on which it is measured")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=16_000)
    arguments = parser.parse_args()
    if arguments.out.exists():
        parser.error(f"{arguments.out} exists")
    torch.manual_seed(0)
    np.random.seed(0)
    features, pictures = examples(map(recoloured, torch.cat(list(map(images_of, arguments.folders)))), 0.25)
    tail = Tail().to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(tail.parameters(), betas=(0.9, 0.99), fused=True)
    for step in range(arguments.steps):
        optimizer.param_groups[0]["lr"] = 1.5e-3 * min((step + 1) / 100, 1 - step / arguments.steps)
        rows = torch.randint(len(features), (BATCH,))
        with torch.autocast("cpu", torch.bfloat16):
            drawn = tail(torch.cat([features[row] for row in rows]))
        F.l1_loss(drawn.float(), torch.cat([pictures[row] for row in rows])).backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = {name: weight.half().contiguous() for name, weight in tail.state_dict().items()}
    save_file(weights, arguments.out, {TEACHER: load_autoencoder().digest})
    with torch.no_grad():
        pairs = zip(*examples(images_of(arguments.test)[:100], 0), strict=True)
        errors = torch.stack([F.mse_loss(tail(x.float()).clamp(-1, 1), picture) for x, picture in pairs])
    print(f"PSNR against the whole decoder: {(10 * (4 / errors).log10()).mean():.1f} dB")


if __name__ == "__main__":
    main()

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tcgan.runs.run import Run
from tests.helpers import TINY_GAN, TINY_UNET, settings, write_classes

QUICK = settings("train.batch_size=4", "train.check_samples=0")


def test_other_classes_reuse_all_but_the_embeddings_and_blocks_can_be_frozen(cli, trained):
    write_classes(Path("other"), {"ant": 4, "bee": 4})
    command = ["train-gan", "other", "--init", trained["model"], "--kimg", 0.008, "--freeze", 1, *QUICK]
    assert "Reset: λ, mapping.embedding, discriminator/embedding." in cli(*command).stderr
    before, after = load_file(trained["model"]), load_file(cli.json(*command)["model"])
    for name in ("discriminator/from_image.weight", "discriminator/blocks.0.conv.weight"):
        assert torch.equal(before[name], after[name])
    for name in ("discriminator/blocks.1.conv.weight", "synthesis.start"):
        assert 0 < (before[name] - after[name]).abs().max() < 0.2


def test_a_diffusion_model_starts_from_its_own_kind_alone(cli, photos, trained):
    source = cli.json("train-dm", photos, "--kimg", 0.008, "--labels", "none", *TINY_UNET)["run"]
    assert "Reset: labels." in cli("train-dm", photos, "--init", source, "--kimg", 0.008, *QUICK).stderr
    assert "is a gan model" in cli.refusal("train-dm", photos, "--init", trained["run"])
    assert "--freeze" in cli.refusal("train-gan", photos, "--freeze", 1, *TINY_GAN)
    wider = settings("model.channel_max=32", "model.channel_base=512", "model.latent_dim=64")
    assert "fit those of" in cli.refusal("train-gan", photos, "--init", trained["run"], "--kimg", 0.004, *wider)


@pytest.mark.parametrize("steered", [[], settings("transition.variety_target=0.01", "transition.generator_clip=0.9")])
def test_labels_that_were_learnt_keep_their_strength_or_the_reset_is_named(cli, photos, steered):
    source = cli.json("train-gan", photos, "--kimg", 0.04, *TINY_GAN, *steered)["model"]
    learnt = float(load_file(source)["mapping.transition"])
    assert learnt > 0.1
    command = ["train-gan", photos, "--init", source, "--kimg", 0.2, *QUICK]
    assert "Reset: none" in cli(*command, "--out", "kept").stderr
    first = Run(Path("kept")).record.snapshots[0]
    assert (first.status["transition"], first.status.get("generator_transition", learnt)) == pytest.approx((1, learnt))
    assert "Reset: λ." in cli(*command, "--set", "transition.initial=0").stderr

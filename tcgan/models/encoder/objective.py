"""Self-supervised encoders: MoCo-v2 (Chen, Fan et al., 2020) and SimCLR (Chen, Kornblith et al., 2020)."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.swa_utils import get_ema_multi_avg_fn

from tcgan.config.schema.encoder import EncoderRecipe
from tcgan.config.shape import colours_among
from tcgan.models.encoder.resnet import ResNet
from tcgan.models.encoder.views import two_views
from tcgan.system import ranks
from tcgan.system.device import upload
from tcgan.training import rates
from tcgan.training.batch_norm import SharedBatchNorm
from tcgan.training.batches import Batch
from tcgan.training.objective import Compiler, Objective, Phase, Stats

EMBEDDING_WIDTH = 128


def _contrast(similarities: Tensor, matches: Tensor, temperature: float) -> tuple[Tensor, Stats]:
    loss = F.cross_entropy(similarities / temperature, matches)
    return loss, {"loss": loss, "matched": (similarities.argmax(dim=1) == matches).float().mean()}


def simclr_loss(embeddings: Tensor, temperature: float) -> tuple[Tensor, Stats]:
    """Each of 2N unit vectors must pick its twin, N places away, from the other 2N − 1."""
    places = torch.arange(len(embeddings), device=embeddings.device)
    similarities = (embeddings @ embeddings.t()).masked_fill(places[:, None] == places, -torch.inf)
    return _contrast(similarities, places.roll(len(places) // 2), temperature)


def moco_loss(queries: Tensor, keys: Tensor, queue: Tensor, temperature: float) -> tuple[Tensor, Stats]:
    """Each query must pick its own key over all those in the queue."""
    similarities = torch.cat([(queries * keys).sum(dim=1, keepdim=True), queries @ queue.t()], dim=1)
    return _contrast(similarities, torch.zeros(len(queries), dtype=torch.int64, device=queries.device), temperature)


class _Contrastive(Objective):
    def __init__(self, recipe: EncoderRecipe, channels: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.config = recipe.contrast
        self._two_views = two_views
        # Under SimCLR, statistics of one process's images would help a view to find its twin.
        is_shared = self.config.method == "simclr"
        backbone = ResNet(recipe.model, channels, SharedBatchNorm if is_shared else nn.BatchNorm2d)
        width = backbone.features
        norm = (SharedBatchNorm if is_shared else nn.BatchNorm1d)(width) if self.config.head_norm else nn.Identity()
        self.encoder = nn.Sequential(
            backbone, nn.Linear(width, width), norm, nn.ReLU(), nn.Linear(width, EMBEDDING_WIDTH)
        )

    def can_split_batches(self) -> bool:
        return False

    def model(self) -> nn.Module:
        return self.encoder[0]

    def use_compiler(self, compiled: Compiler) -> None:
        self._two_views = compiled(two_views)

    def phases(self) -> list[Phase]:
        sgd = self.recipe.optimizer
        self.optimizer = torch.optim.SGD(
            self.encoder.parameters(), sgd.lr, sgd.momentum, weight_decay=sgd.weight_decay, fused=True
        )
        for weight in self.encoder.parameters():  # a skipped first update would leave these unset
            self.optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
        return [Phase(self.optimizer, self.loss)]

    def prepare_step(self, images_seen: int) -> None:
        rates.follow(self.optimizer, self.recipe.optimizer, (images_seen + self.recipe.train.batch_size) / 1000)

    def views(self, batch: Batch) -> Tensor:
        colours = batch.images[:, : colours_among(batch.images.shape[1])]
        return self._two_views(colours, self.recipe.model.size, self.config.least_crop_area, self.config.flip)

    def loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        raise NotImplementedError


class SimClr(_Contrastive):
    """SimCLR, whose negatives are the other views of the batch."""

    def loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        own = F.normalize(self.encoder(self.views(batch)).float())
        embeddings = torch.cat([ranks.all_gather(view) for view in own.chunk(2)])
        with torch.autocast(embeddings.device.type, enabled=False):
            return simclr_loss(embeddings, self.config.temperature)


class Moco(_Contrastive):
    """MoCo, whose negatives are a queue of keys from a trailing encoder."""

    queue: Tensor

    def __init__(self, recipe: EncoderRecipe, channels: int) -> None:
        super().__init__(recipe, channels)
        self.key_encoder = copy.deepcopy(self.encoder)
        self.register_buffer("queue", F.normalize(torch.randn(self.config.queue, EMBEDDING_WIDTH)))

    def prepare_step(self, images_seen: int) -> None:
        super().prepare_step(images_seen)
        self.shuffle = upload(torch.randperm(self.recipe.train.batch_size), self.queue.device)

    def _embed(self, encoder: nn.Module, images: Tensor) -> Tensor:
        """Embed images in groups with their own batch statistics, as if each were on its own device."""
        groups = images.tensor_split(max(min(self.config.norm_groups // ranks.count(), len(images) // 2), 1))
        return F.normalize(torch.cat([encoder(group) for group in groups]).float())

    def loss(self, batch: Batch) -> tuple[Tensor, Stats]:
        first, second = self.views(batch).chunk(2)
        with torch.no_grad():
            follow = get_ema_multi_avg_fn(self.config.key_momentum)
            follow(list(self.key_encoder.parameters()), list(self.encoder.parameters()), None)
            # Shuffled, or a query could find its key by the batch statistics that they share.
            own = ranks.share(len(self.shuffle))
            keys = self._embed(self.key_encoder, ranks.all_gather(second)[self.shuffle[own]])
            keys = ranks.all_gather(keys)[self.shuffle.argsort()]
        queries = self._embed(self.encoder, first)
        queue = self.queue
        self.queue = torch.cat([keys, queue])[: len(queue)]
        with torch.autocast(queries.device.type, enabled=False):
            return moco_loss(queries, keys[own], queue, self.config.temperature)

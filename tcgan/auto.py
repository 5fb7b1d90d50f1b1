"""Settings for a run without a recipe, from its data, device and budget. The rest is in base/auto-*."""

from tcgan.recipe import Table, nested
from tcgan.request import Request


def largest_resolution(device_type: str) -> int:
    """The most that a raw folder is prepared at, unless --resolution says otherwise."""
    return 32 if device_type == "cpu" else 128


def default_kimg(device_type: str) -> float:
    return 200 if device_type == "cpu" else 2000


def choose(request: Request, resolution: int, device_type: str) -> Table:
    """Wider networks learn more from each image but see fewer, so they need a longer budget to win."""
    on_cpu = device_type == "cpu"
    if request.time_budget:
        is_long = request.time_budget >= (120 if on_cpu else 60)
    else:
        is_long = (request.kimg or request.asked.get("train.total_kimg") or default_kimg(device_type)) >= 1000
    widest = (64 if on_cpu else 128) * (2 if is_long else 1)
    batch_size = 16 if on_cpu or resolution > 128 else 32
    return nested(
        {
            "model.channel_max": widest,
            "model.channel_base": max(resolution, 32) * widest // 4,
            "optimizer.lr": 0.006 * 64 / widest,
            "loss.r1_gamma": resolution / 64,
            "train.batch_size": batch_size,
            "train.micro_batch_size": min(batch_size, max(2**22 // resolution**2, 4)),
        }
    )

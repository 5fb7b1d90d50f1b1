"""From what `sample` is asked for to the files that it writes."""

from contextlib import ExitStack

from tcgan.config.sampling import SampleRequest
from tcgan.errors import InputError
from tcgan.system import ranks
from tcgan.system.grids import GRID_COLUMNS
from tcgan.workflows.image_sets import real_images
from tcgan.workflows.sample.images import Samples, write_samples
from tcgan.workflows.sample.interpolate import walk
from tcgan.workflows.sample.mixing import mix
from tcgan.workflows.sample.model import Model
from tcgan.workflows.sample.variations import varied_order
from tcgan.workflows.top_up.order import top_up_order


def sample(model: Model, asked: SampleRequest) -> Samples:
    if asked.boxes and model.info.extra != "mask":
        raise InputError("--boxes is for a model that draws masks.", "Leave it out.")
    place = asked.out, asked.overwrite
    if between := asked.interpolate:
        return ranks.on_main(lambda: walk(between, model, asked.classes, asked.seeds_or(4), asked.video, *place))
    if crossover := asked.crossover:
        return ranks.on_main(lambda: mix(model, asked.classes, asked.seeds_or(5), crossover, *place))
    labels = model.labels_named(asked.classes)
    canvas = None
    if asked.top_up:
        with ExitStack() as cleanup:
            images = real_images(model.info, model.run, asked.real, asked.training, cleanup)
            order, _ = top_up_order(model.sampler, images, asked.top_up, labels, asked.seed)
            return write_samples(model, order, *place, asked.boxes)
    if asked.variations:
        toward = labels if asked.classes else []
        seeds = asked.seeds_or(GRID_COLUMNS)
        finder = model.finder(asked.training)
        order, canvas = varied_order(model.sampler, asked.variations, toward, seeds, finder, asked.keep_copies)
    else:
        finder = None if asked.keep_copies else model.finder(asked.training)
        order = model.order(asked.classes, asked.seeds, asked.seed, asked.count, asked.per_class, finder)
    return write_samples(model, order, *place, asked.boxes, canvas)

"""Building the networks and the extra loss terms that a recipe names, from the registry."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from tcgan.config import registry
from tcgan.config.recipe import validate
from tcgan.config.schema.common import GeneratorRecipe
from tcgan.config.shape import ImageShape
from tcgan.errors import InputError
from tcgan.training.objective import Stats


def _from_plugin(
    role: registry.Role, kind: str, table: Mapping[str, Any] | None, shape: ImageShape, classes: int
) -> Any:
    entry = registry.require((role,), kind, "The recipe")[role]
    module = entry.factory(validate(entry.settings, table or {}, f"The {role} {kind}"), shape, classes)
    if not isinstance(module, nn.Module):
        raise InputError(f"The {role} {kind} is a {type(module).__name__}.", "Make it a torch.nn.Module.")
    return module


def build_network(recipe: Any, role: registry.Role, shape: ImageShape, classes: int, kind: str | None = None) -> Any:
    """The plug-in's network that the recipe names for `role`, or else the built-in one of `kind` or of `model.kind`."""
    if plugin := recipe.plugin_networks().get(role):
        return _from_plugin(role, plugin.kind, plugin.model_extra, shape, classes)
    entry = registry.find(role, kind or recipe.model.kind)
    assert entry is not None  # the schema allows only the built-in kinds here
    return entry.factory(recipe.model, shape, classes)


def check_output(role: str, output: Any, *allowed: tuple[int, ...]) -> Tensor:
    """Refuse what a plug-in's network gave unless it has an allowed shape, since a wrong one might broadcast."""
    if not isinstance(output, Tensor) or tuple(output.shape) not in allowed:
        given = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise InputError(f"The plug-in's {role} gave {given}.", f"It must give {' or '.join(map(str, allowed))}.")
    return output.float()


def trainable(*modules: nn.Module) -> Iterable[nn.Parameter]:
    """The modules' weights, less any that a plug-in has frozen."""
    return (weight for module in modules for weight in module.parameters() if weight.requires_grad)


class ExtraTerms(nn.ModuleList):
    """The plug-ins' terms in one network's loss. Their weights train with that network, and their state is saved."""

    def __init__(self, recipe: GeneratorRecipe, role: registry.Role, shape: ImageShape, classes: int) -> None:
        terms = {name: term for name, term in sorted(recipe.terms.items()) if registry.find(role, name)}
        super().__init__(_from_plugin(role, name, term.model_extra, shape, classes) for name, term in terms.items())
        self.term_weights = {f"{role}/{name}": term.weight for name, term in terms.items()}

    def add_to(self, loss: Tensor, seen: Any) -> tuple[Tensor, Stats]:
        """The loss with each weighted term of the pass `seen` added, and the terms' unweighted values."""
        values = {name: check_output(name, term(seen), ()) for name, term in zip(self.term_weights, self, strict=True)}
        for name, value in values.items():
            loss = loss + self.term_weights[name] * value
        return loss, values

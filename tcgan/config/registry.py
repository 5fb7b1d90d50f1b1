"""The one registry of networks and loss terms, built in or from a user's plug-in, by role and kind."""

import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from tcgan.config.schema.common import Settings
from tcgan.errors import InputError, TcganError
from tcgan.system.storage import digest, file_digest
from tcgan.system.text import listing, suggest

Role = Literal[
    "generator", "discriminator", "denoiser", "features", "generator_loss", "discriminator_loss", "denoiser_loss"
]

_PACKAGE = Path(__file__).parents[1]


class Entry(NamedTuple):
    """What is registered under one role and kind."""

    factory: Callable[..., Any]
    settings: type[Settings]
    source: Path  # the file that registered it
    source_digest: str

    @property
    def is_built_in(self) -> bool:
        return self.source.is_relative_to(_PACKAGE)


_entries: dict[tuple[Role, str], Entry] = {}


def register[Factory: Callable[..., Any]](
    role: Role, kind: str, settings: type[Settings] = Settings
) -> Callable[[Factory], Factory]:
    """Decorate a module's class, or a function that makes a module, so that a recipe can name it as `kind`.

    It is called with its validated `settings`, the `ImageShape` and the number of classes, which is 0 without
    labels. A feature network is called with its settings alone.
    """
    if role not in get_args(Role):
        raise InputError(f"There is no role {role!r}.", suggest(role, get_args(Role)))
    if not kind or "." in kind:
        raise InputError(f"A {role} cannot be named {kind!r}.", "Use letters, digits and hyphens.")
    if not (isinstance(settings, type) and issubclass(settings, Settings)):
        raise InputError(f"The settings of {kind} must be a subclass of tcgan.Settings.", "Derive them from it.")
    source = Path(inspect.stack(context=0)[1].filename)

    def decorate(factory: Factory) -> Factory:
        earlier = _entries.get((role, kind))
        # A notebook's cells are not files, and running one again must replace what it registered.
        if earlier and earlier.source != source and earlier.source.is_file():
            raise InputError(f"Both {earlier.source} and {source} define the {role} {kind!r}.", "Rename one.")
        _entries[role, kind] = Entry(factory, settings, source, file_digest(source) if source.is_file() else "")
        return factory

    return decorate


def load_plugin(path: Path) -> None:
    """Run a user's Python file. Nothing else in tcgan imports code that a user has named."""
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"The plug-in {path} is not a Python file.", "Give --plugin the path of a .py file.")
    source = path.resolve()
    loader = SourceFileLoader(f"tcgan_plugin_{digest(str(source))[:12]}", str(source))
    spec = spec_from_loader(loader.name, loader)
    assert spec is not None
    module = sys.modules[loader.name] = module_from_spec(spec)
    # As when it is run as a script, the file can import its neighbours.
    sys.path.append(str(source.parent))
    try:
        # Cached bytecode would hide an edit that kept the file's size within the same second.
        exec(loader.source_to_code(source.read_bytes(), str(source)), module.__dict__)
    except TcganError:
        raise
    except Exception as error:  # a user's file can fail in any way
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(source)]
        where = f" at line {lines[-1]}" if lines else ""
        raise InputError(f"The plug-in {path} failed{where}: {type(error).__name__}: {error}", "Correct it.") from error


def find(role: Role, kind: str) -> Entry | None:
    return _entries.get((role, kind))


def require(roles: tuple[Role, ...], kind: str, origin: str, files: Sequence[str] = ()) -> dict[Role, Entry]:
    """The plug-ins' entries of `kind` under any of `roles`. Without one, the error says what `origin` needs."""
    if found := {role: entry for role in roles if (entry := find(role, kind)) and not entry.is_built_in}:
        return found
    what = "loss term" if roles[0].endswith("_loss") else "feature network" if roles[0] == "features" else roles[0]
    loaded = [name for (role, name), entry in _entries.items() if role in roles and not entry.is_built_in]
    made_with = f" It was made with {listing(files)}." if files else ""
    offered = f" The plug-ins given define: {listing(loaded, 10)}." if loaded else ""
    raise InputError(
        f"{origin} needs a plug-in that defines the {what} {kind!r}.{made_with}{offered}",
        "If you trust that Python file, name it with --plugin FILE.",
    )

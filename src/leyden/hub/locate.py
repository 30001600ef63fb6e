"""From what the user typed to verified files on this machine, and to what is known of them before they are."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from leyden.checkpoint import sizes
from leyden.checkpoint.config import Config
from leyden.checkpoint.gguf.discovery import gguf_file, is_predictor, part_paths
from leyden.checkpoint.gguf.model import Gguf
from leyden.checkpoint.sizes import Sizes
from leyden.errors import CheckpointError
from leyden.hub import lm_studio, ollama, remote_gguf, remote_safetensors
from leyden.hub import manifest as hub
from leyden.hub.download import Download
from leyden.hub.receipts import Advance, Receipt, adopt, receipt_of, receipts, repository_folder
from leyden.hub.sources import Source, is_address, pins, quant_of


@contextmanager
def progress(what: str, total: int) -> Iterator[Advance]:
    """On stderr, and only if it takes a while."""
    from tqdm import tqdm

    every = 0.5 if sys.stderr.isatty() else 15
    with tqdm(
        desc=what, total=total, unit="B", unit_scale=True, delay=every * 2, mininterval=every, maxinterval=every
    ) as bar:
        yield bar.update


def pull(manifest: hub.Manifest) -> Receipt:
    if missing := Download(manifest).missing_bytes():
        licence = manifest.licence or "not stated"
        print(f"Downloading {manifest.source}: {missing / 1e6:,.0f} MB. Its licence is {licence}.", file=sys.stderr)
    with progress(str(manifest.source), Receipt(manifest).bytes) as advance:
        return Download(manifest, advance).run()


def _in_another_store(name: str) -> Path | None:
    """Ollama's or LM Studio's file of that name, unless the hub's cache has it too."""
    try:
        source = Source.parse(name)
    except CheckpointError:
        return ollama.find(name)
    if not source.quant or source.revision != "main" or receipt_of(source):
        return None
    on_the_hub = f"{source.repository}:{source.quant}"
    names = [f"hf.co/{on_the_hub}", f"huggingface.co/{on_the_hub}", name]
    found = next(filter(None, map(ollama.find, names)), None)
    return found or lm_studio.find(source.repository, source.quant)


@dataclass
class Reference:
    """A model that may not have been downloaded yet."""

    name: str
    path: Path | None = None
    source: Source | None = None

    @classmethod
    def of(cls, model: str | Path) -> "Reference":
        try:
            path = Path(model).expanduser()
            exists = path.exists() and model != ""
            is_folder = path.is_dir()
        except (OSError, RuntimeError) as error:
            raise CheckpointError(f"{model} cannot be read: {error}.") from None
        is_short_name = isinstance(model, str) and model in pins()
        if is_short_name and not (is_folder and (path / "config.json").exists()):
            exists = False  # only a checkpoint of that name overrules it
        if exists and not is_folder and not gguf_file(path):
            raise CheckpointError(
                f"{path} is a file; name the folder that holds config.json and the weights, or a GGUF."
            )
        if not exists and path.suffix == ".gguf" and not is_address(str(model)):
            raise CheckpointError(f"{path} is missing.")
        if not exists and isinstance(model, Path):
            raise CheckpointError(f"{model} is neither a folder nor a hub name of the form owner/model.")
        if exists:
            return cls(str(model), path=gguf_file(path) or path)
        if elsewhere := _in_another_store(str(model)):
            return cls(str(model), path=elsewhere)
        return cls(str(model), source=Source.parse(str(model)))

    @property
    def gguf(self) -> bool:
        return bool(self.source.quant) if self.source else bool(self.path and not self.path.is_dir())

    @cached_property
    def receipt(self) -> Receipt | None:
        """If it is in the cache. The hub is asked only about what is not: `pull` brings a newer revision."""
        if self.source:
            found = receipt_of(self.source)
            return found if found and not found.adopted else None
        path = Path(self.path or "").absolute()
        root = next((folder.parent for folder in path.parents if folder.name == "snapshots"), None)
        return next((receipt for receipt in receipts(root) if receipt.model == path), None) if root else None

    @cached_property
    def manifest(self) -> hub.Manifest:
        assert self.source
        if self.receipt:
            return self.receipt.manifest
        try:
            return hub.manifest(self.source)
        except hub.OutOfReachError:
            found = receipt_of(self.source) or adopt(self.source)
            if not found:
                raise
            self.receipt = found
            return found.manifest

    def _only_on_the_hub(self) -> bool:
        # The manifest comes first: where the hub is out of reach, asking for it may find a receipt in the cache.
        return bool(self.source and self.manifest and not self.receipt)

    @cached_property
    def _headers(self) -> Gguf:
        if self._only_on_the_hub():
            return remote_gguf.on_the_hub(self.manifest)
        return Gguf.read(self.fetch())

    @cached_property
    def described(self) -> tuple[Config | None, Sizes]:
        """A GGUF that Leyden cannot make out has no config, and its size is that of its files."""
        if self.source and "sizes" in (pin := self.source.pin):
            shape = pins()[pin["made_from"]]["shape"] if "made_from" in pin else pin["shape"]
            return Config(shape, Path(self.name, "config.json")), Sizes(**pin["sizes"])
        if self.gguf:
            try:
                return self._headers.outline(), sizes.of_a_gguf(self._headers)
            except hub.HubError:
                raise
            except CheckpointError:  # another runtime may know it
                if not self.path:
                    return None, Sizes(Receipt(self.manifest).bytes)
                return None, Sizes(sum(path.stat().st_size for path in part_paths(self.path) if path.exists()))
        if self._only_on_the_hub():
            return remote_safetensors.config_and_sizes(self.manifest)
        folder = self.fetch()
        config = Config.read(folder / "config.json")
        return config, sizes.on_disk(folder, config)

    @property
    def config(self) -> Config:
        """For Leyden's own engine: a GGUF that it cannot read is refused."""
        if self.gguf and not (self.source and self.source.pin):
            self._headers.require_readable()
        config, _ = self.described
        assert config
        return config

    @property
    def drafter_config(self) -> Config:
        if self.gguf:
            raise CheckpointError(f"{self.name} is a GGUF; a drafter must be a folder or a repository of safetensors.")
        return self.config

    def outline(self) -> tuple[Config | None, Sizes]:
        """As `described`, but it says nothing where the hub is out of reach."""
        try:
            return self.described
        except hub.OutOfReachError:
            return None, Sizes(0)

    def destination(self, rough: bool = False) -> Path:
        """Where `fetch` will leave it. If `rough`, what only the hub can tell may be left as a capital word."""
        if not self.source:
            return Path(self.path or "").absolute()
        snapshots = repository_folder(self.source.repository) / "snapshots"
        if pin := self.source.pin:
            return snapshots / self.source.revision / min(filter(quant_of, pin.get("files", ())), default="")
        try:
            return Receipt(self.manifest).model
        except hub.OutOfReachError:
            if not rough:
                raise
            return snapshots / "REVISION" / (f"FILE-{self.source.quant}.gguf" if self.gguf else "")

    def in_ollamas_dialect(self) -> bool:
        """Whether it is a GGUF on this machine that llama.cpp would refuse."""
        return bool(self.path and self.gguf and self.described[0] and self._headers.in_ollamas_dialect)

    def side_file(self) -> Path | None:
        """Where a GGUF's MTP will lie, if it has a file of its own."""
        if not self.gguf or not self.outline()[1].drafter:
            return None
        if self.source and self.source.pin:
            return self.destination().with_name(next(filter(is_predictor, self.source.pin["files"])))
        last = self._headers.parts[-1].path
        if not self._headers.has_side_file:
            return None
        if not self._only_on_the_hub():
            return last.absolute()
        return Receipt(self.manifest).folder / last.relative_to(self.manifest.source.repository)

    def missing_bytes(self) -> int:
        return 0 if not self.source or self.receipt else Download(self.manifest).missing_bytes()

    def fetch(self) -> Path:
        if self._only_on_the_hub():
            self.receipt = pull(self.manifest)
        if self.receipt:
            self.receipt.require_intact()
        return self.path or Receipt(self.manifest).model

"""`minitrain.load`: open the weights that a path or a hub id stands for. Every command does."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from minitrain.checkpoint.dcp_io import read_tensors
from minitrain.checkpoint.overlay import as_trained, overlay_of
from minitrain.checkpoint.reader import Reader
from minitrain.checkpoint.store import is_checkpoint
from minitrain.config import from_settings
from minitrain.config.load import settings_in
from minitrain.config.values import is_url, without_credentials
from minitrain.data.batch import NO_LABEL
from minitrain.errors import CheckpointError, ConfigError
from minitrain.guards.mixing import can_decode_with_a_cache
from minitrain.hf.base import read_checkpoint
from minitrain.hf.latest import latest_weights, run_settings
from minitrain.hf.load import Pretrained
from minitrain.hf.origin import Origin
from minitrain.hf.stored import INDEX_FILE, open_tensors
from minitrain.hf.upload import cached_copy
from minitrain.ingest.choose_tokenizer import OLDER_TOKENIZER_FILES, load_tokenizer
from minitrain.ingest.tokenizer import GENERATION_CONFIG, Tokenizer, read_table
from minitrain.models import Decoder
from minitrain.models.choose import stored_converters
from minitrain.models.converter import Read
from minitrain.models.init import allocate
from minitrain.plugins import import_folder, refuse_stored
from minitrain.runtime import hub
from minitrain.runtime.config_json import CUSTOM_NAME, text_config
from minitrain.runtime.device import cuda_fault
from minitrain.runtime.remote import Folder, RemotePath, folder_at
from minitrain.training.build.cpu import add_cpu_kernels
from minitrain.training.build.model import full_model
from minitrain.training.build.text import Prompt, TextGenerator, as_list, encode
from minitrain.training.sampler import Completion, Sampler, Sampling, groups_of

ADAPTER_FILE = "adapter_config.json"
CONFIG_FILES = ["config.json", ADAPTER_FILE]
TOKENIZER_FILES = ["tokenizer.json", *OLDER_TOKENIZER_FILES]


def load(
    path: str | os.PathLike,
    *,
    device: str | torch.device = "auto",
    dtype: str | torch.dtype = "float32",
    tokenizer: str | os.PathLike | None = None,
    model: str | None = None,
    plugins: Collection[str] = (),
    base: str | os.PathLike | None = None,
    lazy: bool = False,
) -> "SavedModel":
    """A run's latest weights, a checkpoint, an export, a PEFT adapter or a model on the hub.

    `path` may be a URL in an object store.
    `tokenizer` is a folder or hub id, for weights that have none. `model` and `plugins` name your
    own spec and converters as `package.module:NAME`: none is imported on a folder's word. `base` is
    where an adapter's base is now. With `lazy`, no tensor is read until it is needed.
    """
    if (kind := str(dtype).removeprefix("torch.")) not in ("float32", "bfloat16"):
        raise ConfigError(f"The dtype {dtype} is neither float32 nor bfloat16.")
    name = os.fspath(path)
    saved = SavedModel(
        name if is_url(name) else _place(path), model, _place(base) if base else None
    )
    saved.device, saved.dtype = str(device), getattr(torch, kind)
    saved.plugins = [plugins] if isinstance(plugins, str) else plugins
    saved.tokenizer_path = _place(tokenizer) if tokenizer else None
    if not lazy:  # a run that goes on may replace or delete the files
        _ = saved.model, saved.stop_ids
    return saved


class SavedModel(TextGenerator):
    """A checkpoint, a Hugging Face model or a PEFT adapter. Opening one imports nothing."""

    device, dtype = "auto", torch.float32
    tokenizer_path: str | None = None
    plugins: Collection[str] = ()
    spec_flag = "--model"
    """How the user can give `spec`, which is a `model.name`."""

    def __init__(self, name: str, spec: str | None = None, base: str | None = None) -> None:
        self.spec = spec
        found = _find(given := folder_at(name) if is_url(name) else _folder(name, CONFIG_FILES))
        self.place = self.name = name if found == given else str(found)
        """Where the weights are. `name` is that too or, for an export at a URL, its download."""
        self.checkpoint = None if _has_config(found) else Reader(found, base)
        self.run: dict[str, Any] = {} if found == given else run_settings(given)
        """The settings of the run that saved them, by dotted key, where those are known."""
        if isinstance(found, RemotePath) and not self.checkpoint:
            found = cached_copy(found)
            self.name = str(found)
        self.base: str | None = None
        """The model that has the weights which an adapter leaves out."""
        self.source: str | None = self.name
        """The Hugging Face model that the weights are, or began as."""
        self.origin = Origin.read(found)
        if self.checkpoint:
            saved = self.checkpoint.manifest
            self.run, self.origin = (
                settings_in(saved.config),
                Origin(saved.run_id, saved.progress.step),
            )
            self.base = (base or as_trained(saved.base)) if saved.base else None
            self.source = base or self.base or saved.source
        elif (found / ADAPTER_FILE).exists() and self._peft("config").is_adapter(found):
            self.source = self.base = base or hub.pinned(
                *self._peft("config").adapter_base(self.name)
            )
            if not self.base:
                raise ConfigError(f"The adapter {self.name} names no base. Give it with --base.")
        self._spare_base = None if self.base else base
        if not self.checkpoint:
            self.refuse_spare_base()

    def _peft(self, module: str) -> Any:
        return import_folder("methods/lora/peft", module, f"The adapter {self.name}")

    def __repr__(self) -> str:
        step = self.origin.step if self.origin and not self.checkpoint else None
        when = "" if step is None else f" (step {step})"
        return self.place + when + (f", an adapter on {self.base}" if self.base else "")

    # ---- In this process

    @cached_property
    @torch.inference_mode(False)
    def model(self) -> Decoder:
        """Unsharded, and in evaluation mode."""
        self.refuse_spare_base()
        device = _device(self.device)
        read = self.reader(model := self.meta_model())
        # Buffers keep their dtype: an expert bias in 16 bits would route differently.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(self.dtype)
        add_cpu_kernels(model, device)
        if overlay := overlay_of(model):
            overlay.pack(model)
        self.fill(model, read, device)
        return model.eval()

    @property
    def tokenizer(self) -> Tokenizer:
        if not self._tokenizer and (size := self.model.config.vocab_size) != 256:
            raise ConfigError(
                f"{self.name} has no tokenizer, and its {size:,} ids are not bytes. Give the "
                "folder or hub id of its tokenizer with --tokenizer, or as tokenizer= in Python."
            )
        return self._tokenizer or Tokenizer.of_bytes()

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        return self.find_tokenizer(self.tokenizer_path)

    @cached_property
    def sampler(self) -> Sampler:
        return Sampler(self.model, can_decode_with_a_cache(self.model))

    @torch.no_grad()
    def score(self, texts: Prompt | Sequence[Prompt]) -> Tensor | list[Tensor]:
        """For each text or chat, the log-probability of each token but the first."""
        every, is_one = as_list(texts)
        scores = []
        for ids in (encode(self.tokenizer, text, add_generation_prompt=False) for text in every):
            self.sampler.check(ids)
            hidden = self.sampler.hidden_states([ids])
            labels = torch.tensor([[*ids[1:], NO_LABEL]], device=hidden.device)
            scores.append(self.model.lm_head(hidden, {"labels": labels}).log_probs[0, :-1].cpu())
        return scores[0] if is_one else scores

    def _tokenizer_and_stop_ids(self) -> tuple[Tokenizer, Collection[int]]:
        return self.tokenizer, self.stop_ids

    def _generate_ids(self, prompts: list[list[int]], sampling: Sampling) -> list[list[Completion]]:
        return self.sampler.generate(groups_of(prompts, sampling), sampling)

    # ---- In parts, for a mesh or an export

    @cached_property
    def _table(self) -> dict[str, Any]:
        """The model's config.json."""
        if self.checkpoint:
            return self.checkpoint.manifest.model
        try:
            return hub.read_config(self.base or self.name)
        except ConfigError as error:
            if not self.base:
                raise
            advice = "If it has moved, give it with --base."
            raise ConfigError(f"{self.name} needs its base: {error}\n{advice}") from None

    @property
    def trained_as(self) -> Any:
        """The `model.name` that the files claim."""
        return self._table.get(CUSTOM_NAME) or self.run.get("model.name")

    @property
    def settings(self) -> dict[str, Any]:
        """The config keys that name this model."""
        trained_as = self.trained_as
        if not self.spec:
            other_way = (
                f"\nIf it computes what a built-in model does, add {self.spec_flag} with its name."
            )
            refuse_stored(self.name, "model.name", trained_as, self.spec_flag, other_way)
        settings = {
            "model.name": self.spec or "llama3",  # any built-in one: model_type decides
            "training.plugins": stored_converters(self._table, self.name, self.plugins),
        }
        if self.checkpoint:
            return settings
        adapter = {"lora.from_pretrained": self.name} if self.base else {}
        return settings | {"model.from_pretrained": self.base or self.name} | adapter

    def meta_model(self) -> Decoder:
        """Unsharded, with its adapter, and in float32."""
        if self.checkpoint:
            return self.checkpoint.meta_model(self.settings["model.name"], self.plugins)
        return full_model(from_settings(self.settings), torch.float32)

    def reader(self, model: Decoder) -> Read:
        """It fills tensors of `model`, which is from `meta_model` and not yet sharded."""
        if self.checkpoint:
            return read_checkpoint(self.checkpoint, model)
        pretrained, adapter = Pretrained(self.base or self.name, model), overlay_of(model)

        def read(tensors: Mapping[str, Tensor]) -> None:
            pretrained.read({k: x for k, x in tensors.items() if k not in pretrained.lacking})
            if adapter:
                adapter.load(tensors)

        return read

    def fill(self, model: Decoder, read: Read, device: torch.device, verify: bool = True) -> None:
        """Give `model`, which may be sharded by now, memory and the values from its `reader`."""
        if verify:
            self.verify()
        allocate(model, device)
        read({name: tensor.detach() for name, tensor in model.tensors().items()})

    def adapter_reader(self, model: Decoder) -> Read:
        """It fills only the adapter's tensors, and so needs no weights of the base."""
        if self.checkpoint:
            return partial(read_tensors, folder=self.checkpoint.folder)
        adapter = overlay_of(model)
        assert adapter
        return adapter.load

    def refuse_spare_base(self) -> None:
        """Only an export has a use for the base of a checkpoint that holds all its weights."""
        if self._spare_base:
            raise ConfigError(f"--base is for an adapter, and {self.name} holds all its weights.")

    def verify(self) -> None:
        """Only a checkpoint has checksums."""
        if self.checkpoint:
            self.checkpoint.verify()

    def find_tokenizer(
        self, path: str | None = None, revision: str | None = None
    ) -> Tokenizer | None:
        """The one at `path`, else that of the newest weights."""
        given = {"model.hf_assets_path": path, "model.tokenizer_revision": revision}
        config = from_settings(self.settings | given)
        if path:
            return load_tokenizer(config)
        if self.checkpoint:
            return self.checkpoint.tokenizer()
        folders = (_folder(name, TOKENIZER_FILES) for name in (self.name, self.base) if name)
        is_there = any((folder / file).exists() for folder in folders for file in TOKENIZER_FILES)
        return load_tokenizer(config) if is_there else None

    @cached_property
    def stop_ids(self) -> set[int]:
        """The tokenizer's, and those of generation_config.json or, without one, of config.json."""
        table, tokenizer = self._table, self._tokenizer or Tokenizer.of_bytes()
        if "text_config" in table:
            table = text_config(table, table.get("model_type"), self.name)
        if not self.checkpoint:
            file = _folder(self.base or self.name, [GENERATION_CONFIG]) / GENERATION_CONFIG
            table = read_table(file) if file.exists() else table
        ends = table.get("eos_token_id")
        ends = [id_ for id_ in (ends if isinstance(ends, list) else [ends]) if isinstance(id_, int)]
        if self.checkpoint:  # as in its export: in the run's tokenizer, the others may be words
            is_declared = tokenizer.generation_config.get("eos_token_id") is not None
            ends = [] if is_declared else [*filter(tokenizer.is_added, ends)]
        return {*tokenizer.stop_ids, *ends}

    def stored_tensors(self) -> dict[str, tuple[str, list[int]]]:
        """Each one's dtype and shape, in a model's or an adapter's folder."""
        if self.base:
            peft = self._peft("read")
            stored = peft.read_factors(_folder(self.name, [peft.WEIGHTS_FILE, peft.PICKLED_FILE]))
            return {k: (str(x.dtype).removeprefix("torch."), [*x.shape]) for k, x in stored.items()}
        slices = open_tensors(_folder(self.name, ["model*.safetensors", INDEX_FILE]), self.name)
        return {name: (x.get_dtype(), x.get_shape()) for name, x in slices.items()}


def _place(path: str | os.PathLike) -> str:
    if not (text := os.fspath(path)) or is_url(text):
        raise ConfigError(
            f"{without_credentials(text)!r} is no local path, nor a hub id as owner/name."
        )
    return os.path.expanduser(text)


def _device(name: str) -> torch.device:
    gpus = torch.cuda.device_count()
    if name != "cpu" and (fault := cuda_fault()):
        raise ConfigError(f"{fault} Or use --device cpu.")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name != "cpu":
        if not (gpu := re.fullmatch(r"cuda(?::(0|[1-9][0-9]{0,5}))?", name)):
            raise ConfigError(f"The device {name} is none of auto, cpu, cuda and cuda:N.")
        if int(gpu[1] or 0) >= gpus:
            raise ConfigError(f"There is no {name}: this host has {gpus} GPU(s). Use --device cpu.")
    return torch.device(name)


def _folder(name: str, patterns: list[str]) -> Path:
    return hub.local_folder(name, patterns, "PATH")


def _has_config(folder: Folder) -> bool:
    return any((folder / name).exists() for name in CONFIG_FILES)


def _find(folder: Folder) -> Folder:
    is_own = _has_config(folder) or is_checkpoint(folder)
    is_run = (folder / "config.toml").exists() and (folder / ".run_id").exists()
    found = folder if is_own and not is_run else latest_weights(folder) or folder
    if not (_has_config(found) or is_checkpoint(found)):
        raise CheckpointError(
            f"There are no weights in {found}: no checkpoint, config.json or {ADAPTER_FILE}."
        )
    return found

"""An adapter that PEFT wrote, as factors and full tensors under our names."""

import logging
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from minitrain.config.schema import ModelConfig
from minitrain.errors import ConfigError, listed
from minitrain.hf.load import Pretrained
from minitrain.hf.stored import EMBEDDING, HEAD, TOWER, spellings, unwrapped
from minitrain.methods.lora.adapter import Adapter, factors_of, override, possible_targets
from minitrain.methods.lora.peft.config import (
    CONFIG_FILE,
    DROPOUT,
    EXTRAS_FILE,
    KEY,
    MERGE,
    QUANTIZE,
    WEIGHTS_FILE,
    PeftConfig,
)
from minitrain.methods.lora.peft.extras import read_extras
from minitrain.methods.lora.peft.names import (
    INSIDE,
    PREFIX,
    loaded_name,
    module_name,
    output_order,
    pattern_name,
)
from minitrain.models import Decoder
from minitrain.nn import Experts
from minitrain.runtime.hub import local_folder, pinned
from minitrain.shards import local, shard_extent

logger = logging.getLogger(__name__)

PICKLED_FILE = "adapter_model.bin"
_TOKENS = "token_adapter.trainable_tokens_delta"


class PeftFolder:
    """Checked against a full model that has no adapter yet. That model is given the adapter's
    vocabulary size, and an untied head if the adapter needs one."""

    def __init__(
        self, name: str, model: Decoder, settings: ModelConfig | None = None, folds: bool = False
    ) -> None:
        """`settings` are those that gave `model`. With `folds`, factors on the embedding and the
        head are merged into those matrices, for a run that began so."""
        self.config, self.model = PeftConfig.read(name), model
        self.folder = local_folder(
            name, [CONFIG_FILE, WEIGHTS_FILE, PICKLED_FILE, EXTRAS_FILE], KEY
        )
        self._settings = settings or ModelConfig()
        stored = self._without_vision(read_factors(self.folder)).items()
        self._left = {
            loaded_name(k): x for k, x in stored if not model.spec.hf_unused(model.config, k)
        }
        self._values: dict[str, Tensor] = {}
        self._folded: list[str] = []
        self._folds, self._vocabulary_targets = folds, dict[str, list]()
        full = self._take_vocabulary()
        targets = self._take_factors() | self._vocabulary_targets
        full |= self._take_full()
        extras, values = read_extras(self.folder, model)
        self._values |= values
        self.adapter = Adapter(targets | extras.targets, full | extras.full, *self._own_settings())
        if any(re.search(r"\.experts\.(\d+\.\w+\.weight|\w+_proj)$", key) for key in self._left):
            raise ConfigError(f"{self.folder} holds full experts, which minitrain lacks. {MERGE}")
        if self._left:
            raise self._misfit("has no place for", *self._left)
        if not self._values:
            raise ConfigError(f"{self.folder} holds nothing that would change the text model.")

    @torch.no_grad()
    def read(self, tensors: Mapping[str, Tensor]) -> None:
        """Fill this rank's part of those that the adapter holds."""
        for name, tensor in tensors.items():
            if name in self._values:
                local(tensor).copy_(self._values[name][shard_extent(tensor).slices])

    def warn_of_training(self) -> None:
        """Where training goes on otherwise than it would in PEFT."""
        config = self.config
        differences = {
            "with separate factors on the embedding and the head": config.ensure_weight_tying
            and len(self._vocabulary_targets) == 2,
            f"with what it learnt for {listed(self._folded)} held fixed": self._folded,
            "in both factors, where MiCA freezes B": config.init_lora_weights == "mica",
            "with exact gradients, where VeLoRA approximates them": config.velora_config,
        }
        if found := [words for words, applies in differences.items() if applies]:
            logger.warning("The adapter in %s is trained %s.", self.folder, listed(found))

    def _own_settings(self) -> tuple[float, str | None]:
        """The dropout and the base's format. What PEFT's config cannot hold is in the metadata."""
        path = self.folder / WEIGHTS_FILE
        noted = (safe_open(path, "pt").metadata() or {}) if path.exists() else {}
        if (quantize := noted.get(QUANTIZE)) not in (None, "nf4"):
            raise ConfigError(f"{path} is for a base in {quantize!r}. Upgrade minitrain.")
        return self.config.lora_dropout or float(noted.get(DROPOUT, 0)), quantize

    def _without_vision(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.model.spec.hf_wrapper_type:
            return stored
        vision = {key: stored.pop(key) for key in list(stored) if TOWER.match(key)}
        # Names such as q_proj match the tower too, whose B stays 0 if it only ever saw text.
        if used := [key for key, x in vision.items() if ".lora_A." not in key and x.any()]:
            logger.warning(
                f"Left out of {self.folder}, and so of any export: what it learnt for the vision "
                f"tower ({listed(used, limit=2)}). Logits for text are the same without it."
            )
        for key in [key for key in stored if any(x in stored for x in spellings(key)[1:])]:
            del stored[key]  # a copy, for the text model's own class
        return unwrapped(stored)

    def _take_vocabulary(self) -> dict[str, bool]:
        """The embedding and the head, where the folder has them in full or changes some tokens."""
        copies = {name: self._pop_copies(name) for name in (EMBEDDING, HEAD)}
        if stored := [x for pair in copies.values() for x in pair if x is not None]:
            self._override("vocab_size", len(stored[0]))
        config = self.model.config
        if any(x.shape != (config.vocab_size, config.hidden_size) for x in stored):
            raise ConfigError(
                f"{self.folder} has an embedding or head of {listed(list(x.shape) for x in stored)}"
                f", but the model's are {[config.vocab_size, config.hidden_size]}.{self._its_base}"
            )
        # A tied base has one matrix, of which the folder may store either use.
        shared = next((base for base, _ in copies.values() if base is not None), None)
        found, trained = {}, {}
        for name, (base, own) in copies.items():
            base = shared if base is None and config.tie_word_embeddings else base
            trained[name] = own is not None
            if (matrix := self._fold(name, base if own is None else own)) is not None:
                found[name] = matrix
        if config.tie_word_embeddings and found:
            # PEFT stores the trained tokens of a tied pair once.
            if HEAD not in self._folded and not trained[HEAD] and self._shares_tokens:
                found[HEAD] = found[EMBEDDING]
            if len(found) == 2 and torch.equal(found[EMBEDDING], found[HEAD]):
                del found[HEAD]
            else:
                self._override("tie_word_embeddings", False)
        if self._vocabulary_targets:  # merged, the two would differ
            if self.model.config.tie_word_embeddings and found:
                found[HEAD] = found[EMBEDDING]
            self._override("tie_word_embeddings", False)
        self._values |= found
        return {name: trained[name] for name in found}

    @property
    def _shares_tokens(self) -> bool:
        return EMBEDDING in self._folded and bool(self.config.trainable_token_indices)

    def _pop_copies(self, name: str) -> tuple[Tensor | None, Tensor | None]:
        """The base's matrix, which PEFT stores once it is resized or adapted, and a trained one."""
        module, plain = name.removesuffix(".weight"), self._left.pop(name, None)
        inner = (
            rf"{module}\.(original_module|modules_to_save|(token_adapter\.)?base_layer)\b.*weight"
        )
        copies = {key: self._left.pop(key) for key in list(self._left) if re.fullmatch(inner, key)}
        base = next((x for key, x in copies.items() if "modules_to_save" not in key), None)
        is_tied = self.config.ensure_weight_tying and self.model.config.tie_word_embeddings
        if any(map(self.config.trains_in_full, (EMBEDDING, HEAD) if is_tied else [name])):
            return base, plain
        return base if plain is None else plain, None

    def _fold(self, name: str, matrix: Tensor | None) -> Tensor | None:
        """`matrix` [V, D], or else the base's, with its trained tokens. Takes its factors too."""
        module, config = name.removesuffix(".weight"), self.model.config
        size, dim = config.vocab_size, config.hidden_size
        rows = self._left.pop(f"{module}.{_TOKENS}", None)
        if name == HEAD:
            factors = self._pop_factors(module, dim, size)
        else:
            factors = self._pop_factors(module, size, dim, "lora_embedding_{}")
            factors = [factor.T for factor in reversed(factors)]  # PEFT's are of a [D, V]
        rank = len(factors[0]) if factors else 1
        alpha = self.config.alpha(module, rank)
        if factors and not self._folds:
            self._values |= dict(zip(factors_of(name), factors))
            self._vocabulary_targets[name], factors = [rank, alpha], ()
        if rows is None and not factors:
            return matrix
        self._folded.append(name)
        if matrix is None:
            stored_as = EMBEDDING if config.tie_word_embeddings else name
            self._open_base().read({stored_as: (matrix := torch.empty(size, dim))})
        matrix = matrix.to(torch.float32, copy=True)
        if rows is not None:
            ids = self.config.trainable_token_indices or []
            if isinstance(ids, dict):
                by_module = {key.split(".")[-1]: x for key, x in ids.items()}
                ids = by_module.get(module.split(".")[-1], by_module.get("embed_tokens", []))
            if rows.shape != (len(ids), dim) or not all(0 <= x < size for x in ids):
                raise ConfigError(
                    f"{self.folder} has {list(rows.shape)} trained values for {module}, for the "
                    f"trainable_token_indices {listed(ids)}, but the model's is {[size, dim]}. "
                    "For added tokens, set model.overrides.vocab_size."
                )
            matrix[ids] = rows.float()
        if factors:
            a, b = factors
            matrix += alpha / rank * b @ a
        return matrix

    def _open_base(self) -> Pretrained:
        if not (name := pinned(self._settings.from_pretrained, self._settings.revision)):
            raise ConfigError(f"{self.folder} needs its base. Set model.from_pretrained.")
        return Pretrained(name, self.model)

    def _override(self, key: str, value: Any) -> None:
        override(self.model, self._settings, key, value, str(self.folder))

    def _take_factors(self) -> dict[str, list]:
        spec, targets, unused = self.model.spec, {}, []
        for target, module in possible_targets(self.model).items():
            if isinstance(module, Experts):
                found = self._take_stack(target, module) or self._take_each(target, module)
            else:
                found = self._take_matrix(target, module)
            if found and isinstance(module, nn.Linear):
                if not self.config.adapts(name := module_name(spec, target)):
                    unused.append(name)
                    continue
                if (rank := self.config.rank(name)) != len(found[0]):
                    raise ConfigError(
                        f"{self.folder / CONFIG_FILE} gives {name} the rank {rank}, but its "
                        f"factors have {len(found[0])}. Correct r or rank_pattern."
                    )
            if found:
                a, b, alpha = found
                b = b.unflatten(1, (2, -1)) if b.ndim == 3 and "gate_up_proj" in target else b
                self._values |= dict(zip(factors_of(target), (a, b)))
                targets[target] = [a.shape[-2], alpha]
        if unused:
            logger.warning(
                f"{self.folder} holds factors for {listed(unused, limit=3)}, which its "
                f"{CONFIG_FILE} does not target. They are left out, as in PEFT."
            )
        return targets

    def _take_matrix(self, target: str, module: Any) -> tuple[Tensor, Tensor, float] | None:
        """A [r, in], B [out, r] and alpha."""
        path, (outputs, inputs) = module_name(self.model.spec, target), module.weight.shape
        if not (factors := self._pop_factors(path, inputs, outputs)):
            return None
        a, b = factors
        name = path if isinstance(module, nn.Linear) else f"{path}.weight"  # a router's
        return a, self._in_our_order(target, b), self.config.alpha(name, len(a))

    def _take_stack(self, target: str, experts: Experts) -> tuple[Tensor, Tensor, float] | None:
        """A [E, r, in] and B [E, out, r], from PEFT's [E r, in] and [out, r E]."""
        path, (count, outputs, inputs) = (
            module_name(self.model.spec, target),
            _sizes(target, experts),
        )
        # With both weights adapted, one is a level further in. Their shapes tell them apart.
        for key in (path + INSIDE, path):
            a, b = (self._left.get(f"{key}.lora_{x}.weight", torch.empty(0)) for x in "AB")
            if len(a) % count == 0 and (a.shape[1:], b.shape[:1]) == ((inputs,), (outputs,)):
                a, b = self._pop_factors(key, inputs, outputs)
                b = self._in_our_order(target, b).view(outputs, -1, count).permute(2, 0, 1)
                alpha = self.config.alpha(pattern_name(self.model.spec, target), len(a) // count)
                return a.view(count, -1, inputs), b, alpha
        return None

    def _take_each(self, target: str, experts: Experts) -> tuple[Tensor, Tensor, float] | None:
        """The same from factors for each expert. Gate and up share an A here, so theirs are put
        one above the other, and B is block-diagonal. What the folder lacks is 0."""
        (path, _, weight), (count, outputs, inputs) = (
            target.rpartition("."),
            _sizes(target, experts),
        )
        halves = ("gate_proj", "up_proj") if weight == "gate_up_proj" else (weight,)
        width = outputs // len(halves)
        found: dict[tuple[int, int], tuple[Tensor, Tensor, float]] = {}
        for expert in range(count):
            for place, half in enumerate(halves):
                stored = self.model.spec.hf_name(f"{path}.{half}")
                name = stored.format(expert) if "{}" in stored else f"{path}.{expert}.{half}"
                name = name.removesuffix(".weight")
                if factors := self._pop_factors(loaded_name(name), inputs, width):
                    a, b = factors
                    found[expert, place] = a, b, self.config.alpha(name, len(a)) / len(a)
        if not found:
            return None
        rank = max(len(a) for a, *_ in found.values())
        scale = max(abs(own) for *_, own in found.values()) or 1.0
        all_a = torch.zeros(count, len(halves), rank, inputs)
        all_b = torch.zeros(count, len(halves), width, len(halves), rank)
        for (expert, place), (a, b, own) in found.items():
            all_a[expert, place, : len(a)] = a
            all_b[expert, place, :, place, : len(a)] = b * (own / scale)
        return all_a.flatten(1, 2), all_b.view(count, outputs, -1), scale * rank * len(halves)

    def _pop_factors(
        self, module: str, inputs: int, outputs: int, form: str = "lora_{}.weight"
    ) -> Sequence[Tensor]:
        """A [r, in] and B [out, r], or nothing."""
        keys = [f"{module}.{form.format(letter)}" for letter in "AB"]
        if not (present := [key for key in keys if key in self._left]):
            return ()
        if len(present) == 1:
            raise ConfigError(f"{self.folder} is incomplete: {present[0]} lacks its other factor.")
        a, b = (self._left[key] for key in keys)
        if (a.shape[1:], b.shape) != ((inputs,), (outputs, len(a))):
            raise self._misfit(f"has a matrix of {[outputs, inputs]} for", *keys)
        return [self._left.pop(key).float() for key in keys]

    def _in_our_order(self, target: str, b: Tensor) -> Tensor:
        return b[output_order(self.model.spec, self.model.config, target, len(b)).argsort()]

    def _take_full(self) -> dict[str, bool]:
        """Each tensor of `modules_to_save` and `bias`, and whether it is trained."""
        model, full = self.model, {}
        keys = {key.replace(INSIDE, ""): key for key in self._left}
        for name, tensor in model.tensors().items():
            if (key := keys.get(loaded_name(model.spec.hf_name(name)))) is None:
                continue
            layout = model.spec.hf_layout(name, model.config)
            if self._left[key].shape != (
                shape := (layout.to_hf(tensor) if layout else tensor).shape
            ):
                raise self._misfit(f"has the shape {list(shape)} for", key)
            value, everything = self._left.pop(key), tuple(slice(0, n) for n in tensor.shape)
            self._values[name] = layout.read(value, everything) if layout else value
            is_bias = self.config.bias != "none" and key.endswith("bias")
            is_trained = is_bias or self.config.trains_in_full(key)
            full[name] = is_trained and isinstance(tensor, nn.Parameter)
        return full

    def _misfit(self, verb: str, *keys: str) -> ConfigError:
        shapes = listed((f"{key} {list(self._left[key].shape)}" for key in keys), limit=3)
        return ConfigError(
            f"{self.folder} does not fit: the model {verb} {shapes}.{self._its_base}"
        )

    @property
    def _its_base(self) -> str:
        """What the two bases are called, if they may differ."""
        named, given = self.config.base_model_name_or_path, self._settings.from_pretrained
        if not named or (given and Path(given).resolve() == Path(named).resolve()):
            changed = listed(self._settings.overrides)
            return f" model.overrides changes {changed}." if changed else ""
        return f' It names "{named}" as its base, and model.from_pretrained is "{given or ""}".'


def read_factors(folder: Path) -> dict[str, Tensor]:
    """Every tensor of an adapter's folder, by its name in the base."""
    path = next((folder / x for x in (WEIGHTS_FILE, PICKLED_FILE) if (folder / x).exists()), None)
    if not path:
        raise ConfigError(f"{folder} holds neither {WEIGHTS_FILE} nor {PICKLED_FILE}.")
    try:
        if path.name == WEIGHTS_FILE:
            stored = load_file(path)
        else:
            stored = torch.load(path, map_location="cpu", weights_only=True)
        stored = {key.removeprefix(PREFIX): x.detach() for key, x in stored.items()}
    except pickle.UnpicklingError:  # its own message advises running the file's code
        raise ConfigError(f"{path} is damaged, or holds more than tensors.") from None
    except Exception as error:  # a damaged pickle can raise anything
        raise ConfigError(f"{path} cannot be read as tensors by name: {error}") from None
    if empty := [key for key, x in stored.items() if not (x.ndim and x.numel())]:
        raise ConfigError(
            f"{path} has no values for {listed(empty, limit=2)}. Was it saved from a model that "
            "DeepSpeed or FSDP had sharded? Save it again from the gathered weights."
        )
    return stored


def _sizes(target: str, experts: Experts) -> tuple[int, int, int]:
    """How many matrices, and their outputs and inputs."""
    count, dim, width = experts.down_proj.shape
    return (count, dim, width) if target.endswith("down_proj") else (count, 2 * width, dim)

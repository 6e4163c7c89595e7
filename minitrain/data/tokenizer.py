"""A Hugging Face tokenizer with its special tokens and chat template, or plain bytes."""

import contextlib
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash

from minitrain.data.template import ChatTemplate
from minitrain.errors import DataError
from minitrain.files import read_json

BYTES = "bytes"
FILES = [
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "generation_config.json",
    "additional_chat_templates/*.jinja",
]


class Tokenizer:
    """`definition` is the text of tokenizer.json, and `settings` the table of its config."""

    def __init__(self, definition: str, settings: dict[str, Any], name: str) -> None:
        self.name, self._settings = name, settings
        self._backend = tokenizers.Tokenizer.from_str(definition)
        self._backend.no_truncation()
        self._backend.no_padding()
        self._definition = self._backend.to_str()
        self.is_bytes = self._definition == _byte_definition()
        self.vocab_size: int = max(self._backend.get_vocab().values()) + 1

        self._named = {
            key: token
            for key, value in settings.items()
            if key.endswith("_token")
            and isinstance(token := value.get("content") if isinstance(value, dict) else value, str)
        }
        before, after = self._tokens_around_text()
        self.bos_id = self._id_of("bos_token", default=before)
        self.eos_id = self._id_of("eos_token", default=after)
        if settings.get("add_bos_token") and self.bos_id is not None:
            before = before or [self.bos_id]
        self.document_start = before
        self.document_end = [] if self.eos_id is None else [self.eos_id]

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        return cls(_byte_definition(), {}, BYTES)

    @classmethod
    def from_folder(cls, path: str | Path, name: str | None = None) -> "Tokenizer":
        folder = Path(path)
        if not (folder / "tokenizer.json").is_file():
            raise DataError(f"{folder} has no tokenizer.json.")
        special = _read_table(folder / "special_tokens_map.json")
        settings = {key: value for key, value in special.items() if key.endswith("_token")}
        settings |= _read_table(folder / "tokenizer_config.json")
        stops = _read_table(folder / "generation_config.json").get("eos_token_id")
        if stops is not None:
            settings["stop_token_ids"] = stops if isinstance(stops, list) else [stops]
        try:
            if (template := folder / "chat_template.jinja").is_file():
                settings["chat_template"] = template.read_text("utf-8-sig")
            if others := sorted(folder.glob("additional_chat_templates/*.jinja")):
                files = {"default": template} | {path.stem: path for path in others}
                settings["chat_template"] = [
                    {"name": name, "template": path.read_text("utf-8-sig")}
                    for name, path in files.items()
                ]
            definition = (folder / "tokenizer.json").read_text("utf-8-sig")
            return cls(definition, settings, name or str(path))
        except Exception as error:  # `tokenizers` raises the base class
            raise DataError(f"The tokenizer in {folder} cannot be read: {error}") from None

    def save(self, folder: str | Path) -> None:
        """Write the files that `from_folder` and `transformers.AutoTokenizer` read."""
        folder = Path(folder)
        folder.mkdir(parents=True, exist_ok=True)
        settings = {key: value for key, value in self._settings.items() if key != "auto_map"}
        settings |= self._named
        # This class follows tokenizer.json to the letter, as training did.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        settings["model_input_names"] = ["input_ids", "attention_mask"]
        settings.setdefault("clean_up_tokenization_spaces", False)
        (folder / "tokenizer.json").write_text(self._definition, "utf-8")
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2), "utf-8")

    def identity(self, chat: bool) -> str:
        """A digest of all that decides the tokens of documents, or of conversations too."""
        parts: list[Any] = [self._definition, self.document_start, self.document_end]
        if chat:
            parts += [self._settings.get("chat_template"), self._named]
        return xxhash.xxh3_128_hexdigest(json.dumps(parts, sort_keys=True).encode())

    def encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        """Each text's own tokens, on all cores. The name of a special token is only text here."""
        if self.is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        encodings = self._literal.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def encode_rendered(self, texts: list[str]) -> list[tokenizers.Encoding]:
        """The tokens of rendered chats, special ones included, with their places in the text."""
        return self._untrimmed.encode_batch(texts, add_special_tokens=False)

    def encode_prompt(self, text: str, chat: bool = False) -> list[int]:
        """The tokens for a model to continue: a document's beginning, or a user's message."""
        if chat:
            rendered = self.template().render([{"role": "user", "content": text}], prompt=True)
            return self.encode_rendered([rendered])[0].ids
        ids = self.document_start + self.encode_texts([text])[0].tolist()
        # Where nothing opens a document, the end of the one before it does.
        return ids or list(self.document_end)

    def stream_text(self, ids: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text of `ids`, as soon as each character is whole. `after` is the prompt, if any."""
        # A token's text can depend on the one before it, which decides about a leading space.
        shown, pending = list(after), []
        for token in ids:
            pending.append(token)
            text = self._backend.decode(shown + pending)[len(self._backend.decode(shown)) :]
            if text and not text.endswith("\ufffd"):
                yield text
                shown, pending = pending, []
        if rest := self._backend.decode(shown + pending)[len(self._backend.decode(shown)) :]:
            yield rest

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens that end a text or a turn."""
        stops = {*self.document_end, *self._settings.get("stop_token_ids", [])}
        with contextlib.suppress(DataError):  # without a usable template there are no turns
            closing = self.template().turn_ends[1]
            stops |= {id_ for id_, token in self._added.items() if closing.endswith(token)}
        return sorted(stops)

    @property
    def has_template(self) -> bool:
        return bool(self._settings.get("chat_template"))

    def template(self, with_tools: bool = False) -> ChatTemplate:
        """Of several named ones, the one that `transformers` would choose."""
        templates = self._templates
        if not (chosen := (with_tools and templates.get("tool_use")) or templates.get("default")):
            raise DataError(
                f"A chat needs a chat template, and the tokenizer ({self.name}) has none. Use an "
                "instruction-tuned model's tokenizer, or put a chat_template.jinja in its folder."
            )
        return chosen

    @cached_property
    def _templates(self) -> dict[str, ChatTemplate]:
        sources = self._settings.get("chat_template")
        if isinstance(sources, list):
            sources = {entry["name"]: entry["template"] for entry in sources}
        named = sources if isinstance(sources, dict) else {"default": sources}
        return {
            name: ChatTemplate(source, self._named, list(self._added.values()))
            for name, source in named.items()
            if source and name in ("default", "tool_use")
        }

    @cached_property
    def _added(self) -> dict[int, str]:
        added = self._backend.get_added_tokens_decoder()
        return {id_: token.content for id_, token in added.items() if token.content.strip()}

    @cached_property
    def _literal(self) -> tokenizers.Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self._definition)
        backend.encode_special_tokens = True
        return backend

    @cached_property
    def _untrimmed(self) -> tokenizers.Tokenizer:
        # A post-processor may trim white space from the offsets, which would lose its labels.
        definition = json.loads(self._definition) | {"post_processor": None}
        return tokenizers.Tokenizer.from_str(json.dumps(definition))

    def _tokens_around_text(self) -> tuple[list[int], list[int]]:
        probe = self._backend.encode("a")
        own = [place for place, added in enumerate(probe.special_tokens_mask) if not added]
        return (probe.ids[: own[0]], probe.ids[own[-1] + 1 :]) if own else (probe.ids[:1], [])

    def _id_of(self, key: str, default: list[int]) -> int | None:
        named = self._backend.token_to_id(self._named[key]) if key in self._named else None
        return next(iter(default), None) if named is None else named


def _byte_definition() -> str:
    # The byte-level alphabet keeps printable bytes, and gives the others stand-ins in order.
    alphabet = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(sorted(letter for letter in alphabet if ord(letter) > 255))
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    vocabulary = {letter: byte for byte, letter in enumerate(letters)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(
        add_prefix_space=False, use_regex=False
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend.to_str()


def _read_table(path: Path) -> dict[str, Any]:
    return read_json(path, DataError) if path.exists() else {}

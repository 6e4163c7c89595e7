"""Text in and text out, around the ids that an engine or a sampler takes and gives."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from minitrain.errors import ConfigError, DataError
from minitrain.hf.generation import with_token_ids
from minitrain.ingest.documents import check_unicode
from minitrain.ingest.tokenizer import Tokenizer
from minitrain.training.engine import Engine
from minitrain.training.sampler import Completion, Sampling

Prompt = str | Sequence[Mapping[str, Any]]
"""A text, or a chat: a list of messages, each with a `role` and a `content`."""


class TextGenerator:
    """Gives `generate` to a class that can decode ids."""

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int = Sampling.max_new_tokens,
        do_sample: bool | None = None,
        temperature: float | None = None,
        top_p: float = 1.0,
        top_k: int | None = None,
        num_return_sequences: int = 1,
        eos_token_id: int | Collection[int] | None = None,
        seed: int = 0,
        batch_size: int = Sampling.batch_size,
    ) -> str | list[str]:
        """The new text for each prompt, and within that for each sample. One prompt that is not in
        a list gives one text. It is greedy, unless an argument asks for sampling."""
        samples = top_p != 1 or bool(top_k) or num_return_sequences != 1 or bool(temperature)
        if samples and (do_sample is False or temperature == 0):
            raise ConfigError(
                "Greedy decoding has no use for temperature, top_p, top_k or num_return_sequences. "
                "Leave them out, or sample: do_sample=True, at a temperature above 0."
            )
        tokenizer, stop_ids = self._tokenizer_and_stop_ids()
        if eos_token_id is not None:
            stop_ids = [eos_token_id] if isinstance(eos_token_id, int) else eos_token_id
        sampling = Sampling(
            max_new_tokens=max_new_tokens,
            temperature=float(bool(do_sample) or samples) if temperature is None else temperature,
            top_p=top_p,
            top_k=top_k or 0,
            num_return_sequences=num_return_sequences,
            seed=seed,
            batch_size=batch_size,
            stop_ids=sorted(stop_ids),
            vocab_size=tokenizer.vocab_size,
        )
        every, is_one = as_list(prompts)
        ids = [encode(tokenizer, prompt) for prompt in every]
        texts = [
            "".join(tokenizer.stream_text(x.ids[:-1] if x.stopped else x.ids, after=prompt))
            for prompt, completions in zip(ids, self._generate_ids(ids, sampling))
            for x in completions
        ]
        return texts[0] if is_one and num_return_sequences == 1 else texts

    def _tokenizer_and_stop_ids(self) -> tuple[Tokenizer, Collection[int]]:
        raise NotImplementedError

    def _generate_ids(self, prompts: list[list[int]], sampling: Sampling) -> list[list[Completion]]:
        raise NotImplementedError


class EngineTextGenerator(TextGenerator):
    """From the weights as they now are. It stops where their export would."""

    engine: Engine
    tokenizer: Tokenizer | None

    def _tokenizer_and_stop_ids(self) -> tuple[Tokenizer, Collection[int]]:
        if self.tokenizer is None:
            raise ConfigError(
                "This run reads token ids, and has no tokenizer to generate text with. Set "
                "model.hf_assets_path, or give ids to trainer.engine.generate()."
            )
        _, settings = with_token_ids(self.engine.info.hf_config, self.tokenizer, None)
        return self.tokenizer, settings["eos_token_id"] or ()

    def _generate_ids(self, prompts: list[list[int]], sampling: Sampling) -> list[list[Completion]]:
        return self.engine.generate(prompts, sampling)


def as_list(prompts: Any) -> tuple[list[Prompt], bool]:
    """The prompts, and whether just one was given, outside any list."""
    every = prompts if isinstance(prompts, str | Mapping) else list(prompts)
    if isinstance(every, list) and not (every and isinstance(every[0], Mapping)):
        return every, False
    return [every], True  # type: ignore[list-item]


def encode(tokenizer: Tokenizer, prompt: Prompt, add_generation_prompt: bool = True) -> list[int]:
    if isinstance(prompt, str):
        check_unicode("A prompt", prompt)
        return tokenizer.encode_prompt(prompt)
    if not (isinstance(prompt, Sequence) and prompt and all(map(_is_message, prompt))):
        raise DataError(
            f"A prompt is {prompt!r:.80}. Give a string, or a chat such as "
            '[{"role": "user", "content": "Hello"}].'
        )
    messages: Any = prompt
    text = tokenizer.template().render([*map(dict, messages)], prompt=add_generation_prompt)
    check_unicode("A prompt", text)
    return tokenizer.encode_rendered([text])[0].ids


def _is_message(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and len(value) > 1

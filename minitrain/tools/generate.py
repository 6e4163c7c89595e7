"""Stream a sample from a checkpoint, a Hugging Face folder or a PEFT adapter."""

import argparse
import sys
from functools import partial

from minitrain.ingest.documents import check_unicode
from minitrain.loading import SavedModel, load
from minitrain.tools.arguments import WEIGHTS, add_weights_options, location, place
from minitrain.tools.conversation import converse
from minitrain.training import Sampling


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="minitrain generate", description=__doc__)
    parser.add_argument("path", type=location, help=WEIGHTS)
    parser.add_argument("--prompt", help="without it, --chat holds a conversation on stdin")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument("--max-new-tokens", type=int, default=200)
    parser.add_argument("--temperature", type=float, default=0.8, help="0 takes the likeliest")
    parser.add_argument("--top-p", type=float, default=0.95)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--tokenizer", type=place, help="a folder or hub id, if the model has none")
    add_weights_options(parser)
    options = parser.parse_args(arguments)
    if not (options.temperature >= 0 and 0 < options.top_p <= 1 and options.max_new_tokens >= 0):
        parser.error("needs --temperature >= 0, --top-p in (0, 1] and --max-new-tokens >= 0")
    if not 0 <= options.seed < 2**64:
        parser.error("--seed must be at least 0 and below 2**64")
    if options.prompt is None and not options.chat:
        parser.error("needs --prompt, or --chat to hold a conversation")

    check_unicode("--prompt", options.prompt or "")
    saved = load(
        options.path,
        device=options.device,
        dtype=options.dtype,
        tokenizer=options.tokenizer,
        model=options.model,
        plugins=options.plugin,
        base=options.base,
    )
    print(f"Weights: {saved}", file=sys.stderr)
    tokenizer, answer = saved.tokenizer, partial(_answer, saved, options)
    if options.prompt is None:
        converse(tokenizer, answer, saved.sampler.context, options.max_new_tokens)
    else:
        answer(tokenizer.encode_prompt(options.prompt, chat=options.chat), 0)


def _answer(saved: SavedModel, options: argparse.Namespace, prompt: list[int], turn: int) -> str:
    """Print the text as it comes, and return it."""
    sampling = Sampling(
        options.max_new_tokens,
        options.temperature,
        options.top_p,
        seed=options.seed + turn,  # a full context can lead to the same prompt again
        stop_ids=saved.stop_ids,
        vocab_size=saved.tokenizer.vocab_size,
    )
    ids, said = saved.sampler.stream(prompt, sampling), ""
    print("" if options.chat else options.prompt, end="", flush=True)
    for text in saved.tokenizer.stream_text(ids, after=prompt):
        print(text, end="", flush=True)
        said += text
    print(flush=True)
    return said

"""The snippets of docs/api.md, and `minitrain.load` against transformers."""

import os
import re

import pytest
import torch
import transformers
from torch.testing import assert_close

import minitrain
from tests import reference
from tests.harness import ROOT, logged, on_ranks
from tests.tools.test_conversation import TEMPLATE


def run_the_page(folder):
    os.chdir(folder)
    page, names = (ROOT / "docs/api.md").read_text("utf-8"), {}
    _, log = logged(exec, "".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return log, names["history"], names["log_probs"]


@pytest.mark.slow
def test_the_page_runs_and_its_model_learns_to_count(tmp_path):
    ((log, history, log_probs),) = on_ranks(1, run_the_page, tmp_path)
    assert history[-1]["step"] == 40 and "step 20: 'one two' -> " in log
    assert log.count("\n three four\n") == 2  # from the trainer, and from what it saved
    assert log_probs.shape == (12,)


def test_a_loaded_model_generates_and_scores_texts_and_chats_as_transformers_does(tmp_path):
    table = reference.LLAMA | {"vocab_size": 256, "eos_token_id": None}
    net = reference.save_random_model(tmp_path, table, tokenizer=True)
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    saved = minitrain.load(tmp_path, device="cpu", dtype=torch.float32)
    (tmp_path / "model.safetensors").unlink()  # it has been read

    chat = [{"role": "user", "content": "Hi"}]
    texts = saved.generate([chat, "To be"], max_new_tokens=5)
    asked = theirs.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    for prompt, text in zip([asked, "To be"], texts, strict=True):
        ids = net.generate(torch.tensor([theirs.encode(prompt)]), max_new_tokens=5)[0]
        assert theirs.decode(ids) == prompt + text
    assert saved.generate(chat, max_new_tokens=5) == texts[0]
    assert saved.generate("To be", eos_token_id=int(ids[5])) == ""
    with pytest.raises(minitrain.ConfigError, match="Greedy decoding has no use"):
        saved.generate("To be", temperature=0, top_p=0.9)
    assert len(set(saved.generate("a", max_new_tokens=9, num_return_sequences=3))) == 3

    for text, found in zip(["u:Hi;", "To be", "a"], saved.score([chat, "To be", "a"]), strict=True):
        ids = torch.tensor(theirs.encode(text))
        expected = net(ids[None]).logits[0].log_softmax(-1)[range(len(ids) - 1), ids[1:]]
        assert_close(found, expected, atol=2e-5, rtol=0)
    for path, words in {"": "no local path", "https://example.invalid/m": "object store"}.items():
        with pytest.raises(minitrain.ConfigError, match=words):
            minitrain.load(path)

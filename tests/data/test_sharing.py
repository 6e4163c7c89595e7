"""A prompt that is computed once, against the same documents each in full."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from minitrain.cpu import sparse_attention
from minitrain.data.batch import Batch
from minitrain.data.sharing import LAST_QUERY, shortened
from minitrain.nn import attention, masks
from minitrain.training import Objective
from tests import reference
from tests.families import FAMILIES
from tests.harness import (
    assert_same,
    curve,
    from_folder,
    layout,
    make_trainer,
    on_ranks,
    record,
    run_cases,
    train,
)


def batch_of(rows, width=None):
    """Each row is a list of documents, and each of those a prompt and its answer."""
    width = width or max(sum(len(p + a) for p, a in row) for row in rows)
    ids, positions = torch.zeros(2, len(rows), width, dtype=torch.int64)
    labels, is_token = torch.full_like(ids, -100), torch.zeros_like(ids, dtype=torch.bool)
    for number, row in enumerate(rows):
        end = 0
        for prompt, answer in row:
            begin, end = end, end + len(prompt + answer)
            ids[number, begin:end], is_token[number, begin:end] = torch.tensor(prompt + answer), 1
            positions[number, begin:end] = torch.arange(end - begin)
            labels[number, end - len(answer) - 1 : end - 1] = torch.tensor(answer)
    return Batch(input_ids=ids, labels=labels, positions=positions, is_token=is_token)


WORDS = st.lists(st.integers(1, 2), min_size=1, max_size=5)


@pytest.mark.parametrize("packs", [False, True])
@given(st.lists(st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=5), min_size=1, max_size=3))
@settings(max_examples=60, derandomize=True, deadline=None)
def test_each_token_sees_what_it_saw_in_its_own_document(packs, rows):
    batch = batch_of(rows)
    short, places = shortened(batch, True, lambda length: length + 2, packs)
    assert not packs or int((short["is_token"] == 0).sum()) == 2
    spans = torch.stack([short[LAST_QUERY], short["positions"]])
    visible = masks.visible_to(slice(0, spans.shape[2]), spans, None)
    for row, column in batch["is_token"].nonzero().tolist():
        position, place = int(batch["positions"][row, column]), places[row, column]
        seen = visible[own := 0 if packs else row, place]
        assert short["positions"][own, seen].tolist() == list(range(position + 1))
        assert short["input_ids"][own, seen].equal(
            batch["input_ids"][row, column - position : column + 1]
        )
        assert short["labels"][own, place] == batch["labels"][row, column]
    assert short["is_token"].sum() == batch["is_token"].sum()
    assert (short["labels"] >= 0).sum() == (batch["labels"] >= 0).sum()


def long_group():
    """Answers that span blocks of the kernels, so that some blocks are skipped."""
    answers = [[n] * length for n, length in enumerate((150, 3, 140, 70), 2)]
    batch = batch_of([[([1] * 40, answer) for answer in answers]])
    return batch, *shortened(batch, True, lambda length: length + 5)


@pytest.mark.parametrize("window", [None, 20, 60])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_kernels_give_each_answer_its_own_attention(window, has_sinks):
    batch, short, places = long_group()
    width, generator = short["labels"].shape[1], torch.Generator().manual_seed(0)
    assert width == 39 + 4 + 363 + 5
    leaves = [torch.randn(1, width, heads, 8, generator=generator) for heads in (4, 2, 2)]
    leaves = [x.requires_grad_() for x in (*leaves, torch.randn(4, generator=generator))]
    rest = 0.3, window, leaves[3] if has_sinks else None
    documents = masks.document_mask((batch["positions"] == 0).cumsum(1))
    expected = attention.attend(*(x[:, places[0]] for x in leaves[:3]), documents, *rest)
    mask = masks.SharedPromptMask(short[LAST_QUERY], short["positions"])
    for attend in (attention.attend, sparse_attention.attend):
        found = attend(*leaves[:3], mask, *rest)[:, places[0]]
        assert_close(found, expected)
        grads = (
            torch.autograd.grad(x.sin().sum(), leaves[: 3 + has_sinks], retain_graph=True)
            for x in (found, expected)
        )
        assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("window", [None, 60])
def test_a_gpus_block_mask_keeps_every_visible_key(window, monkeypatch):
    monkeypatch.setattr(masks, "compiled", lambda function, device: function)
    monkeypatch.setattr(masks.gpu, "holds", lambda tensor: True)
    _, short, _ = long_group()
    mask = masks.SharedPromptMask(short[LAST_QUERY], short["positions"])
    blocks, tokens = mask.blocks_within(window), torch.arange(short["labels"].shape[1])
    kept = blocks.to_dense()[0, 0].bool()[tokens[:, None] // 128, tokens // 128]
    found = kept & blocks.mask_mod(0, 0, tokens[:, None], tokens)
    assert found.equal(masks.visible_to(slice(0, len(tokens)), mask.spans, window)[0])


class Plain(Objective):
    def prepare(self, batch):
        ids = batch["input_ids"].tolist()
        answers = lambda x: (x[8:10], x[9 : 10 + x[0] % 6], x[3:7])  # noqa: E731
        return batch_of([[(x[: 2 + x[1] % 7], a) for a in answers(x)] for x in ids], 48)

    def sums(self, predictions, batch):
        return {"loss": -(predictions.log_probs * torch.arange(48) / 48).sum()}


class Sharing(Plain):
    shares_prompts = True


def settings_of(folder, family, objective):
    if not (folder / "start").exists():
        reference.save_random_model(folder / "start", FAMILIES[family])
    experts = {"moe.aux_loss_weight": 0.5} if "moe" in family or "deepseek" in family else {}
    return from_folder(folder, objective) | experts | {
        "objective.name": f"{__name__}:{objective}",
        "objective.z_loss_weight": 0.1,
        "training.steps": 1,
        "training.global_batch_size": 5,
        "training.local_batch_size": 2,
    }  # fmt: skip


def in_this_process(settings):
    return {name: piece.values for name, piece in record(settings).items()}


@pytest.mark.parametrize("family", ["gemma3", "deepseek_v3", "qwen3_5"])
def test_gradients_loads_and_the_balance_loss_are_those_of_unshared_documents(tmp_path, family):
    expected = in_this_process(settings_of(tmp_path, family, "Plain"))
    assert_same(in_this_process(settings := settings_of(tmp_path, family, "Sharing")), expected)
    trainer = make_trainer(settings)
    batch = trainer.objective.prepare(trainer.next_batch())
    tokens = sum(
        int((x.padded["is_token"] > 0).sum()) for x in trainer.engine.split(batch, Sharing())
    )
    trainer.close()
    assert (tokens < batch["is_token"].sum()) == (family != "qwen3_5")


@pytest.mark.slow
def test_sharing_changes_nothing_on_a_mesh(tmp_path):
    [expected] = on_ranks(1, in_this_process, settings_of(tmp_path, "deepseek_v3", "Plain"))
    meshes = {"pipeline": layout(pp=2, ep=2), "sequence": layout(tp=2, cp=2, ep=2)}
    settings = settings_of(tmp_path, "deepseek_v3", "Sharing")
    cases = {k: [settings | x | {"job.dump_folder": str(tmp_path / k)}] for k, x in meshes.items()}
    for found in run_cases(4, record, cases).values():
        assert_same(found, expected)


def chat_settings(folder):
    """Chats of uneven lengths with one system prompt, and LoRA with dropout."""
    reference.save_random_model(folder / "start", reference.LLAMA, tokenizer=True)
    template = "{% for m in messages %}{{ m.role[0] | upper }}{{ m.content }}.{% endfor %}"
    template += "{% if add_generation_prompt %}A{% endif %}"
    (folder / "start/tokenizer_config.json").write_text(
        json.dumps({"chat_template": template, "eos_token": "."})
    )
    turns = lambda n: [("system", "BE BRIEF"), ("user", "Q" * n), ("assistant", str(7**n))]  # noqa: E731
    chats = ([{"role": r, "content": text} for r, text in turns(1 + n % 9)] for n in range(30))
    (folder / "chats.jsonl").write_text("\n".join(json.dumps({"messages": x}) for x in chats))
    return from_folder(folder) | {
        "training.dataset": str(folder / "chats.jsonl"),
        "training.seq_len": 64,
        "training.steps": 1,
        "training.global_batch_size": 5,
        "training.local_batch_size": 3,
    }


def test_chats_are_packed_and_share_their_system_prompt(tmp_path):
    settings = chat_settings(tmp_path)
    expected = record(settings, lambda trainer, _: setattr(trainer.objective, "shares_prompts", 0))
    assert_same(in_this_process(settings), {name: x.values for name, x in expected.items()})
    trainer = make_trainer(settings)
    parts = trainer.engine.split(batch := trainer.next_batch(), trainer.objective)
    trainer.close()
    assert [len(part.padded["labels"]) for part in parts] == [1, 1]
    assert sum(part.padded["labels"].numel() for part in parts) < batch["is_token"].sum()


@pytest.mark.slow
def test_packed_chats_have_the_same_dropout_on_a_mesh(tmp_path):
    settings = chat_settings(tmp_path) | {"lora.rank": 2, "lora.dropout": 0.3}
    meshes = {"one": {}, "pp": layout(pp=2), "cp": layout(cp=2), "fsdp": {}}
    for name, mesh in meshes.items():
        own = settings | mesh | {"job.dump_folder": str(tmp_path / name), "training.steps": 2}
        on_ranks(1 if name == "one" else 2, train, own)
        meshes[name] = curve(own)
        assert_close(meshes[name], meshes["one"], rtol=1e-5, atol=0)

"""The chunked head, against autograd on the full logits."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from minitrain import ConfigError
from minitrain.nn import OutputHead, lm_head
from minitrain.nn.predictions import HeadRequest, VocabularySum, entropy, log_probs_at
from tests.allocations import AllocationLog


def predict(head, x, labels, batch=None, **request):
    return head(x, {"labels": labels, **(batch or {})}, HeadRequest(**request))


@given(st.integers(1, 1300), st.integers(2, 50))
def test_the_chunked_loss_is_cross_entropy(tokens, vocabulary):
    torch.manual_seed(tokens)
    head, x = OutputHead(8, vocabulary), (5 * torch.randn(1, tokens, 8)).requires_grad_()
    labels = torch.randint(vocabulary, (1, tokens)).masked_fill(torch.rand(1, tokens) < 0.3, -100)
    found, expected = (
        predict(head, x, labels, fused=True).cross_entropy,
        F.cross_entropy(head(x).mT, labels, reduction="sum"),
    )
    assert_close(found, expected)
    grads = [torch.autograd.grad(value / tokens, [x, head.weight]) for value in (found, expected)]
    assert_close(*grads)


@given(st.integers(1, 700), st.sampled_from([0, 0.1, 0.6, 1]), st.booleans())
def test_only_tokens_with_labels_get_logits(tokens, share, fused):
    torch.manual_seed(tokens)
    head, x = OutputHead(8, 20), torch.randn(2, tokens, 8, requires_grad=True)
    labels = torch.randint(20, (2, tokens)).masked_fill(torch.rand(2, tokens) >= share, -100)
    count, projected = int((labels >= 0).sum()), []
    head.exponentiate = lambda y, peak: projected.append(len(y)) or lm_head.exponentiate_(y, peak)
    found = predict(head, x, labels, fused=fused, most_labels=count)
    expected = F.cross_entropy(head(x).mT, labels, reduction="none")
    assert count <= sum(projected) <= count + 64
    assert_close(-found.log_probs, expected)
    assert_close(found.logsumexp, head(x).logsumexp(-1) * (labels >= 0))
    losses = found.cross_entropy / tokens, expected.sum() / tokens
    assert_close(*(torch.autograd.grad(loss, [x, head.weight]) for loss in losses))


@given(st.integers(1, 700))
@settings(max_examples=15, derandomize=True, deadline=None)
def test_a_frozen_head_makes_its_logits_once_for_any_loss(tokens):
    torch.manual_seed(tokens)
    head, x = OutputHead(8, 20).requires_grad_(False), torch.randn(2, tokens, 8, requires_grad=True)
    labels = torch.randint(20, (2, tokens)).masked_fill(torch.rand(2, tokens) < 0.3, -100)
    logits, projected = head(x), []
    expected = -F.cross_entropy(logits.mT, labels, reduction="none"), logits.logsumexp(-1)
    head.linear_fn = lambda rows, *rest: projected.append(len(rows)) or F.linear(rows, *rest)
    factors = torch.randn(2, 2, tokens)
    found = torch.autograd.grad(predict(head, x, labels)[:2], x, [*factors])
    assert_close(found, torch.autograd.grad(expected, x, [*(factors * (labels >= 0))]))
    assert sum(projected) == 2 * tokens


def test_a_count_of_labels_that_is_too_low_is_refused():
    with pytest.raises(ValueError, match="given 200 labels, but most_labels = 3"):
        predict(OutputHead(8, 20), torch.ones(1, 200, 8), torch.ones(1, 200).long(), most_labels=3)


def test_the_bfloat16_loss_is_within_its_rounding_of_float32():
    torch.manual_seed(0)
    head, x = OutputHead(16, 5000).bfloat16(), torch.randn(1, 700, 16).bfloat16()
    labels, weight = torch.randint(5000, (1, 700)), head.weight.float()
    found = predict(head, x.requires_grad_(), labels, fused=True).cross_entropy
    expected = F.cross_entropy((x.float() @ weight.T).mT, labels, reduction="sum")
    assert found.item() == pytest.approx(expected.item(), rel=1e-4)
    for ours, exact in zip(*(torch.autograd.grad(y, [x, head.weight]) for y in (found, expected))):
        assert (ours - exact).float().norm() < 2**-7 * exact.float().norm()


class MaskedHead(OutputHead):
    def logits(self, hidden):
        return super().logits(hidden).index_fill(-1, torch.tensor([0]), -torch.inf)


EXTRAS = {
    "entropy": entropy(),
    "chosen": log_probs_at("ids", 3),
    "squares": VocabularySum(lambda y, _, w: w * y.exp().square().sum(-1, keepdim=True), ("w",)),
}


def example(tokens, vocabulary, kind=OutputHead, dtype=torch.float32):
    """Id 0, which `MaskedHead` rules out, is never asked for."""
    torch.manual_seed(tokens)
    head, x = kind(8, vocabulary).to(dtype), (3 * torch.randn(2, tokens, 8)).to(dtype)
    ids = torch.randint(1, vocabulary, (2, tokens, 4))
    labels = ids[..., 0].masked_fill(torch.rand(2, tokens) < 0.4, -100)
    return head, x.requires_grad_(), labels, {"ids": ids[..., 1:], "w": torch.randn(2, tokens, 1)}


def plain_results(head, x, labels, batch):
    logits = head.logits(x).double()
    log_probs, probs = logits.log_softmax(-1), logits.softmax(-1)
    results = [
        log_probs.gather(-1, labels.clamp(min=1)[..., None]),
        logits.logsumexp(-1, keepdim=True),
        torch.distributions.Categorical(logits=logits).entropy()[..., None],
        log_probs.gather(-1, batch["ids"]),
        batch["w"] * probs.square().sum(-1, keepdim=True),
    ]
    return torch.cat(results, -1).where(labels[..., None] >= 0, 0).float()


def with_gradients(results, head, x):
    return results, *torch.autograd.grad((results + 1).sin().mean(), [x, head.weight])


@settings(max_examples=20)
@given(
    st.integers(1, 600),
    st.integers(2, 50),
    st.sampled_from([OutputHead, MaskedHead]),
    st.booleans(),
    st.booleans(),
)
def test_extras_and_their_gradients_are_autograds(tokens, vocabulary, kind, fused, skips):
    head, x, labels, batch = example(tokens, vocabulary, kind)
    most = int((labels >= 0).sum()) if skips else None
    found = predict(head, x, labels, batch, extras=EXTRAS, fused=fused, most_labels=most).stacked()
    expected = plain_results(head, x, labels, batch)
    assert_close(*(with_gradients(y, head, x) for y in (found, expected)), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("own, ids", [(1.0, None), (2.0, None), (0.5, 6)])
def test_temperatures_and_a_smaller_vocabulary_change_the_logits(own, ids):
    head, x, labels, _ = example(40, 9)
    labels, extras = labels.clamp(max=5), {"entropy": replace(entropy(), temperature=own)}
    found = predict(head, x, labels, extras=extras, temperature=0.7, vocab_size=ids, fused=True)
    logits = head(x)[..., :ids] / 0.7
    expected = [
        logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0],
        logits.logsumexp(-1),
        torch.distributions.Categorical(logits=logits / own).entropy(),
    ]
    expected = torch.stack(expected, -1).where(labels[..., None] >= 0, 0)
    pairs = (with_gradients(y, head, x) for y in (found.stacked(), expected))
    assert_close(*pairs, atol=1e-5, rtol=1e-4)


class TwoBiases(OutputHead):
    def __init__(self):
        super().__init__(8, 9, bias=True)
        self.other = torch.nn.Parameter(torch.zeros(9))

    def logits(self, hidden):
        return F.linear(hidden, self.weight, self.bias + self.other)


def test_parameters_with_one_gradient_get_each_chunk_once():
    torch.manual_seed(0)
    head, x, labels = TwoBiases(), torch.randn(1, 1100, 8), torch.randint(9, (1, 1100))
    losses = predict(head, x, labels).cross_entropy, F.cross_entropy(head(x).mT, labels) * 1100
    grads = (torch.autograd.grad(loss / 1100, [head.bias, head.other]) for loss in losses)
    assert_close(*grads)


def test_bfloat16_extras_are_float32_and_within_its_rounding():
    head, x, labels, batch = example(300, 2000, dtype=torch.bfloat16)
    found = predict(head, x, labels, batch, extras=EXTRAS).stacked()
    expected = plain_results(head, x, labels, batch)
    assert_close(found, expected, atol=2**-8, rtol=0)
    for ours, exact in zip(*(with_gradients(y, head, x) for y in (found, expected))):
        assert (ours - exact).float().norm() < 2**-7 * exact.float().norm()


def test_what_the_loss_ignores_cannot_spoil_its_gradient():
    head, x, labels, batch = example(40, 9)
    batch["w"][labels < 0] = torch.inf
    extras = EXTRAS | {
        "steep": VocabularySum(lambda y, _: (y - y.detach()).sqrt().sum(-1, keepdim=True)),
        "count": VocabularySum(lambda y, _: (y > -2).sum(-1, keepdim=True)),
    }
    found = predict(head, x, labels, batch, extras=extras).stacked()
    expected = plain_results(head, x, labels, batch | {"w": batch["w"].nan_to_num(posinf=0)})
    assert_close(*(with_gradients(y, head, x) for y in (found[..., :-2], expected)))


def test_a_negative_id_is_padding_and_one_past_the_vocabulary_is_impossible():
    head, x, labels, _ = example(4, 9)
    ids = torch.tensor([-100, 8, 9], dtype=torch.int16).expand(2, 4, 3)
    extras = {"chosen": EXTRAS["chosen"]}
    found = predict(head, x, labels.abs() % 9, {"ids": ids}, extras=extras).extras["chosen"]
    assert (found[..., 0] == 0).all() and found[..., 2].isneginf().all()
    assert_close(found[..., 1], head(x).log_softmax(-1)[..., 8])


def test_an_extra_of_another_shape_is_refused():
    head, x, labels, _ = example(4, 9)
    with pytest.raises(ConfigError, match=r'"flat" gives shape \[8\]'):
        predict(head, x, labels, extras={"flat": VocabularySum(lambda y, _: y.sum(-1))})


@pytest.mark.parametrize("field", ["log_probs", "logsumexp"])
def test_a_loss_that_breaks_the_promise_of_fused_is_refused(field):
    head, x, labels, _ = example(4, 9)
    found = predict(head, x, labels, fused=True)
    with pytest.raises(ConfigError, match=r"HeadRequest\(fused=True\)"):
        (found.cross_entropy + getattr(found, field).sum()).backward()


@pytest.mark.parametrize(
    "wanted, chunks", [({"fused": True}, 1.5), ({}, 3.5), ({"extras": {"h": entropy()}}, 10)]
)
def test_neither_pass_holds_more_than_a_few_chunks_of_logits(wanted, chunks):
    chunk = lm_head.CHUNK_TOKENS["cpu"]
    head, x, labels, _ = example(8 * chunk, 1000)
    with AllocationLog() as log:
        found = predict(head, x, labels, **wanted)
        (found.cross_entropy + sum(y.sum() for y in found.extras.values())).backward()
    assert log.peak < chunks * chunk * 1000 * 4

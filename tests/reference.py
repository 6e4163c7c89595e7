"""What transformers and torch.optim compute. Nothing here uses minitrain."""

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

SIZES = {
    "vocab_size": 97, "hidden_size": 32, "intermediate_size": 45, "num_hidden_layers": 4,
    "num_attention_heads": 4,
}  # fmt: skip
LLAMA = SIZES | {"model_type": "llama", "num_key_value_heads": 2}
DEEPSEEK = SIZES | {
    "model_type": "deepseek_v3", "num_key_value_heads": 4, "q_lora_rank": 12, "kv_lora_rank": 8,
    "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 12, "first_k_dense_replace": 1,
    "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 2,
    "topk_group": 1,
}  # fmt: skip


def save_random_model(folder, table, tokenizer=False, **options):
    """Large weights, so that a wrong head order or rotation shows in the logits."""
    torch.manual_seed(0)
    net = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**table))
    for name, tensor in net.state_dict().items():
        # A norm's weight stays near its start, which is 0 where it is stored minus one.
        is_factor = "norm" in name or "scal" in name
        tensor.normal_(mean=tensor.mean().item() if is_factor else 0.0, std=0.15)
    net.save_pretrained(folder, **options)
    if tokenizer:
        save_byte_tokenizer(folder)
    return net.eval()


def save_byte_tokenizer(folder):
    """Each byte is the token of that id."""
    vocabulary = {letter: byte for byte, letter in bytes_to_unicode().items()}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(False, use_regex=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.save(f"{folder}/tokenizer.json")


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def adamw(groups):
    return torch.optim.AdamW(groups, lr=1e-2, betas=(0.9, 0.95), eps=1e-2, weight_decay=0.1)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.mT, labels)


def train(net, tokens_path, steps=3, rows=6, seq_len=16, loss_of=cross_entropy, optimizer=adamw):
    """The plain loop that matches `harness.tiny` without shuffling. Returns loss and norm."""
    samples = torch.from_numpy(np.load(tokens_path)).unfold(0, seq_len + 1, seq_len)
    matrices = [p for p in net.parameters() if p.ndim > 1]
    vectors = [p for p in net.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = optimizer(groups)
    chosen, curve = {}, []
    for router in (m for m in net.modules() if hasattr(m, "e_score_correction_bias")):
        router.register_forward_hook(lambda module, _, out: chosen.update({module: out[-1]}))
    for batch in samples.split(rows)[:steps]:
        net.zero_grad()
        loss = loss_of(net(batch[:, :-1]).logits, batch[:, 1:])
        loss.backward()
        curve.append([loss.item(), torch.nn.utils.clip_grad_norm_(net.parameters(), 1.0).item()])
        optimizer.step()
        for router, experts in chosen.items():
            counts = experts.flatten().bincount(minlength=8).float()
            router.e_score_correction_bias -= 1e-3 * (counts - counts.mean()).sign()
    return curve

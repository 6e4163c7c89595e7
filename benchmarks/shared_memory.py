"""The shared memory that flex_attention's kernels need, with PyTorch's tiles and with minitrain's.

It needs no GPU: it fills in PyTorch's kernel templates for a document mask, and runs Triton's
compiler for each architecture until it has laid out shared memory. That reaches into both, and
was written for torch 2.13 and `pip install triton==3.7.1`. It exits with 1 if ours do not fit.

    python benchmarks/shared_memory.py [--gpu "RTX 4090"] [--tokens 2000]
"""

import argparse
import dataclasses
import itertools
import runpy
import sys
import tempfile
import textwrap
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import jinja2
import torch
import triton
from torch._inductor.template_heuristics.triton import CUDAConfigHeuristic
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget

from minitrain.nn import gpu

# Compute capability, and KiB of shared memory for a thread block.
GPUS = {
    "T4": (75, 64), "A100": (80, 163), "RTX 3090": (86, 99), "RTX 4090": (89, 99),
    "H100": (90, 227), "B200": (100, 227), "RTX 5090": (120, 99),
}  # fmt: skip
HEADS = [(64, 64), (96, 96), (128, 128), (160, 160), (192, 128), (256, 256), (512, 512)]
TEMPLATES = Path(torch.__file__).parent / "_inductor/kernel/flex/templates"
FILES = {"fwd": ["flex_attention", "utilities", "common"], "bwd": ["flex_backwards", "utilities"]}
TILES = {"fwd": ["M", "N"], "bwd": ["M1", "N1", "M2", "N2"]}


def kernel_source(kind, widths, tiles, tokens):
    (qk, v), blocks, names = widths, -(-tokens // 128), []
    rounded = tuple(map(triton.next_power_of_2, widths))
    heads = {"Q": (8, qk), "K": (2, qk), "V": (2, v), "DO": (8, v), "DQ": (8, qk), "DV": (2, v)}
    constants = tiles | {
        "PRESCALE_QK": False, "ROWS_GUARANTEED_SAFE": False, "BLOCKS_ARE_CONTIGUOUS": False,
        "WRITE_DQ": True, "OUTPUT_LOGSUMEXP": True, "OUTPUT_MAX": False, "USE_TMA": False,
        "FLOAT32_PRECISION": "'ieee'", "INDEX_DTYPE": "tl.int32", "SM_SCALE": 0.1,
        "IS_DIVISIBLE": tokens % 128 == 0, "GQA_SHARED_HEADS": 4, "HAS_FULL_BLOCKS": True,
        "QK_HEAD_DIM": qk, "QK_HEAD_DIM_ROUNDED": rounded[0], "SAFE_HEAD_DIM": rounded == widths,
        "V_HEAD_DIM": v, "V_HEAD_DIM_ROUNDED": rounded[1],
        "SPARSE_Q_BLOCK_SIZE": 128, "SPARSE_KV_BLOCK_SIZE": 128,
    }  # fmt: skip
    defines = "".join(f"{key}: tl.constexpr = {value}\n" for key, value in constants.items())

    def tensor(name):
        if name in heads:
            return torch.empty(2, tokens, *heads[name], device="meta").transpose(1, 2)
        return torch.empty(2, 1, *[blocks] * (2 if name.endswith("IDX") else 1), device="meta")

    def arguments():
        return ", ".join([*(f"arg_{name}" for name in names), "documents", "result"])

    def def_kernel(*inputs):
        names.extend(inputs)
        body = defines + "".join(f"{name} = arg_{name}\n" for name in names)
        return f"@triton.jit\ndef kernel({arguments()}):\n" + textwrap.indent(body, "    ")

    def modification(output_name, b, m, n, score=None, grad_score_mod=None, **_):
        if output_name == "mask_mod_output":
            query, key = (f"tl.load(documents + {b} * {tokens} + {index})" for index in (m, n))
            return f"{output_name} = ({n} <= {m}) & ({query} == {key})\n"
        return f"{output_name} = {grad_score_mod or score}\n" if output_name else ""

    def store_output(indices, value, mask, **_):
        strides = tensor("DO" if kind == "fwd" else "K").stride()
        offset = " + ".join(f"{index} * {stride}" for index, stride in zip(indices, strides))
        return f"tl.store(result + {offset}, {value}, {mask})"

    jinja = jinja2.Environment()
    jinja.filters["indent_except_first"] = lambda text, _: text.replace("\n", "\n    ")
    template = "".join((TEMPLATES / f"{file}.py.jinja").read_text() for file in FILES[kind])
    source = jinja.from_string(template).render(
        **constants, def_kernel=def_kernel, gen_argdefs=arguments, gen_defines=lambda: defines,
        modification=modification, store_output=store_output,
        size=lambda name, dim: tensor(name).size(dim),
        stride=lambda name, *dim: tensor(name).stride(*dim),
    )  # fmt: skip
    return "import triton\nimport triton.language as tl\n" + source, names


def shared_kib(kind, arch, dtype, widths, settings, tokens):
    *sizes, stages, warps = settings
    tiles = {f"BLOCK_{name}": size for name, size in zip(TILES[kind], sizes)}
    source, names = kernel_source(kind, widths, tiles, tokens)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "kernel.py")).write_text(source)
        kernel = runpy.run_path(str(path))["kernel"]
    floats = "*fp32" if dtype == torch.float32 else "*bf16"
    types = {f"arg_{name}": "*i32" if name.endswith(("IDX", "BLKS")) else floats for name in names}
    types |= {f"arg_{name}": "*fp32" for name in names if name in ("LSE", "MAX", "DELTA")}
    types |= {"documents": "*i64", "result": floats}
    aligned = {(place,): [["tt.divisibility", 16]] for place in range(len(types))}

    backend = triton.compiler.make_backend(target := GPUTarget("cuda", arch, 32))
    options = backend.parse_options({"num_stages": stages, "num_warps": warps})
    ir.load_dialects(context := ir.context())
    backend.load_dialects(context)
    codegen = backend.get_codegen_implementation(options), backend.get_module_map()
    ast = triton.compiler.ASTSource(kernel, types, {}, aligned)
    module = ast.make_ir(target, options, *codegen, context)
    module = backend.make_ttgir(backend.make_ttir(module, {}, options, arch), {}, options, arch)
    manager = ir.pass_manager(context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, arch, 87)
    manager.run(module, "shared memory")
    return module.get_int_attr("ttg.shared") / 1024


def measure(kind, arch, room, dtype, widths, tokens):
    """KiB with PyTorch's tiles, and with ours."""
    properties = SimpleNamespace(shared_memory_per_block_optin=room * 1024)
    with (
        patch("torch.cuda.get_device_capability", return_value=divmod(arch, 10)),
        patch("torch.cuda.get_device_properties", return_value=properties),
        patch.object(gpu, "holds"),
    ):
        [config] = getattr(CUDAConfigHeuristic(), f"get_flex_attn_{kind}_configs")(widths[0], dtype)
        chosen = gpu.flex_tiles(*(torch.empty(width, dtype=dtype) for width in widths))
    keys = [*(f"BLOCK_{name}" for name in TILES[kind]), "num_stages", "num_warps"]
    theirs = dataclasses.astuple(config)
    ours = tuple(chosen.get(f"{kind}_{key}", value) for key, value in zip(keys, theirs))
    needs = {each: shared_kib(kind, arch, dtype, widths, each, tokens) for each in {theirs, ours}}
    return needs[theirs], needs[ours]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", choices=GPUS, nargs="+", default=list(GPUS))
    parser.add_argument("--tokens", type=int, default=2048)
    options, all_fit = parser.parse_args(), True
    for name, dtype, widths in itertools.product(
        options.gpu, (torch.bfloat16, torch.float32), HEADS
    ):
        arch, room = GPUS[name]
        if arch < 80 and dtype == torch.bfloat16:
            continue
        line = f"{name:9}{room:4} KiB  {dtype!s:15}{widths!s:11}"
        for kind in FILES:
            theirs, ours = measure(kind, arch, room, dtype, widths, options.tokens)
            line += f"  {kind} {theirs:5.1f} -> {ours:5.1f} {'  ' if ours <= room else '!!'}"
            all_fit &= ours <= room
        print(line, flush=True)
    sys.exit(not all_fit)


if __name__ == "__main__":
    main()

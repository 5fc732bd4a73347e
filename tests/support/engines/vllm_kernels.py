"""Compiles vLLM's CPU kernels, which its wheel lacks. Runs in vLLM's environment.

    python vllm_kernels.py SOURCE_FOLDER

Its own build fetches oneDNN from GitHub and compiles three instruction sets. This one takes the
AVX2 sources alone. With no oneDNN, vLLM multiplies through torch.
"""

import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

SOURCES = """cpu/torch_bindings cpu/sgl-kernels/fla cpu/cpu_fused_moe cpu/utils cpu/cpu_attn
cpu/spec_decode_utils cpu/cpu_isa cpu/mamba_cpu cpu/activation cpu/layernorm cpu/mla_decode
cpu/pos_encoding moe/dynamic_4bit_int_moe_cpu"""
FLAGS = "-O1 -w -std=c++20 -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED"
HEAD_SIZES = [32, 64]  # those of the models that are checked


def main(source):
    csrc = source / "csrc"
    sys.path.insert(0, str(csrc / "cpu"))
    import generate_cpu_attn_dispatch as dispatch

    dispatch.HEAD_DIMS_32[:], dispatch.HEAD_DIMS_16[:] = HEAD_SIZES, []
    dispatch.main()
    bindings = csrc / "cpu/torch_bindings.cpp"
    onednn = r"#if (?:.*\\\n)*.*\n(?=  // Helper function to release oneDNN)"
    bindings.write_text(re.sub(onednn, "#if 0\n", bindings.read_text()))

    (source / "lock").unlink(missing_ok=True)  # torch would wait for an interrupted build
    os.environ.setdefault("MAX_JOBS", "1")
    library = cpp_extension.load(
        "_C",
        [str(csrc / f"{name}.cpp") for name in SOURCES.split()],
        extra_cflags=FLAGS.split(),
        extra_ldflags=["-fopenmp"],
        extra_include_paths=[str(csrc)],
        build_directory=str(source),
        is_python_module=False,
    )
    # vLLM picks one of these names by the processor.
    for name in ("_C", "_C_AVX512", "_C_AVX2"):
        shutil.copy(library, Path(sysconfig.get_path("purelib"), "vllm", f"{name}.abi3.so"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

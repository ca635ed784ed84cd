"""Build the kernels for a card that is not there, from the arguments that real steps launch them with."""

import json
import re
import subprocess
import tempfile
from unittest import mock

import torch
import triton
from helpers import VARIED
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

import nago
from nago.models.blocks import executing
from nago.models.kernels import triton_steps
from nago.models.padded import PaddedSteps
from nago.train.device import autocast


def launches():
    """With many fan-ins, widths and sizes, with and without DropPath, in each precision."""
    smooth = nago.PlusGenerator("ws:n=3,k=2,p=0.5", 2e4, activation="silu")
    with mock.patch.object(triton_steps, "launch") as launch:
        for dtype in torch.float32, torch.float16, torch.bfloat16:
            for arch, drop_path in (VARIED.sample(0, 7), 0.0), (VARIED.sample(1, 4), 0.2), (smooth.sample(0, 16), 0.0):
                model = nago.create_model(arch, drop_path=drop_path)
                steps = PaddedSteps(model, triton_steps.TritonKernels())
                with executing(steps), autocast(torch.device("cpu"), dtype):
                    logits = model(torch.randn(2, *model.input_shape))
                logits.sum().backward()
    return [call.args for call in launch.call_args_list]


def main(capability):
    """Triton's own binder says which launches share a build."""
    target = GPUTarget("cuda", capability, 32)
    backend = make_backend(target)
    binders, builds = {}, {}
    for kernel, _, *arguments in launches():
        if kernel.fn not in binders:
            binders[kernel.fn] = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialisation, options = binders[kernel.fn](*arguments, num_warps=triton_steps.WARPS)
        if (key := repr((kernel.fn, specialisation))) not in builds:
            options, *source = kernel._pack_args(backend, options, bound, specialisation, options)
            builds[key] = triton.compile(ASTSource(kernel, *source), target, options.__dict__)
    print(json.dumps(list(map(described, builds.values()))))


def described(build):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    sizes = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
    found = {"name": build.name, "registers": sizes["REG"], "spilled": sizes["STACK"] + sizes["LOCAL"]}
    return found | {"reads_vectors": bool(re.search(r"ld\.global\S*\.v4", build.asm["ptx"]))}
